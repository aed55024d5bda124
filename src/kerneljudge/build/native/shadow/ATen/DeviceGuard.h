// Every operator's header includes this one, whose overload for lists of tensors brings in the whole type system.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/DeviceGuard.h>

namespace at {
inline std::optional<Device> device_of(const Tensor& tensor) {
  if (tensor.defined()) return tensor.device();
  return std::nullopt;
}
}  // namespace at
