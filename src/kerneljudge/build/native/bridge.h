// What a candidate's bindings ask of bridge.cpp, which is built once and holds the real pybind11.
#pragma once

#include <ATen/core/Tensor.h>

struct _object;

namespace kerneljudge {

using Object = ::_object;

// The types that pybind11's own casters convert. Lists, tuples and optionals of them are put together in binding.h.
#define KERNELJUDGE_LEAVES(_)                                                                                      \
  _(bool) _(char) _(signed char) _(unsigned char) _(short) _(unsigned short) _(int) _(unsigned) _(long)            \
  _(unsigned long) _(long long) _(unsigned long long) _(float) _(double) _(std::string) _(at::Tensor) _(at::Scalar) \
  _(at::ScalarType) _(at::Device) _(at::IntArrayRef)

// One call from Python. It owns the converted arguments and every object made on the way.
struct Call;

template <class T>
struct Leaf {
  // Null if the object is no T.
  static T* load(Call& call, Object* object, bool convert);
  static Object* cast(Call& call, const T& value);
  static std::string name(bool as_result);
};

struct Items {
  Object* const* objects;
  size_t size;
};

bool load_list(Call& call, Object* object, bool convert, Items& items);
bool load_tuple(Call& call, Object* object, Items& items);
Object* new_list(Call& call);
void append(Object* list, Object* item);
Object* list_to_tuple(Call& call, Object* list);
Object* none();

struct Overload {
  void (*function)();
  // Null if the arguments don't fit.
  Object* (*invoke)(Call& call, void (*function)(), Object* const* arguments, bool convert);
  // The result's, then each parameter's.
  std::string (*const* type_names)(bool as_result);
  size_t arity;
  // Whether it went through torch::wrap_pybind_function.
  bool wrapped;
};

struct Function;
// Owns default values, which last as long as the process.
Call& definitions();
Function* define(const char* name, const Overload& overload);
void name_parameter(Function* function, const char* name, Object* default_value);
void document(Function* function, const char* text);
void document(Object* module, const char* text);
Object* module_definition(const char* name, void (*fill)(Object* module));

}  // namespace kerneljudge
