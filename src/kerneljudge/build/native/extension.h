// The names that <torch/extension.h> adds to <torch/types.h>, as far as the slim headers have them.
namespace pybind11 {
using namespace kerneljudge::api;
}
namespace py = pybind11;

// In two steps, so that TORCH_EXTENSION_NAME is expanded.
#define PYBIND11_MODULE(name, variable) KERNELJUDGE_MODULE(name, variable)

namespace torch {
using c10::AutoGradMode;
using c10::InferenceMode;
using c10::NoGradGuard;

template <class Target>
auto wrap_pybind_function(Target target) {
  return kerneljudge::bound(+target, true);
}
}  // namespace torch
