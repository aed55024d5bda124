// Conversions, overloads and exceptions for every module on the fast path, by way of the real pybind11.
#include "bridge.h"

#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include <deque>

namespace kerneljudge {

struct Call {
  // Most calls convert a few tensors and numbers, so the casters live here and not on the heap.
  alignas(16) char arena[1024];
  size_t used = 0;
  c10::SmallVector<std::unique_ptr<void, void (*)(void*)>, 24> owned;

  template <class T>
  T& make() {
    constexpr size_t size = (sizeof(T) + 15) / 16 * 16;
    if (used + size > sizeof arena) {
      owned.emplace_back(new T(), [](void* value) { delete static_cast<T*>(value); });
    } else {
      owned.emplace_back(new (arena + used) T(), [](void* value) { static_cast<T*>(value)->~T(); });
      used += size;
    }
    return *static_cast<T*>(owned.back().get());
  }

  Object* own(py::handle object) {
    if (!object) throw py::error_already_set();
    owned.emplace_back(object.ptr(), [](void* value) { Py_DECREF(static_cast<Object*>(value)); });
    return object.ptr();
  }
};

template <class T>
T* Leaf<T>::load(Call& call, Object* object, bool convert) {
  auto& caster = call.make<py::detail::make_caster<T>>();
  return caster.load(object, convert) ? &py::detail::cast_op<T&>(caster) : nullptr;
}

template <class T>
Object* Leaf<T>::cast(Call& call, const T& value) {
  return call.own(py::detail::make_caster<T>::cast(value, py::return_value_policy::move, nullptr));
}

template <class T>
std::string Leaf<T>::name(bool as_result) {
  // "@as a parameter@as a result@", where the two differ.
  std::string text = py::detail::make_caster<T>::name.text;
  if (text[0] != '@') return text;
  size_t middle = text.find('@', 1);
  return as_result ? text.substr(middle + 1, text.size() - middle - 2) : text.substr(1, middle - 1);
}

#define KERNELJUDGE_INSTANTIATE(T) template struct Leaf<T>;
KERNELJUDGE_LEAVES(KERNELJUDGE_INSTANTIATE)

bool load_list(Call& call, Object* object, bool convert, Items& items) {
  static_assert(sizeof(py::object) == sizeof(Object*));
  auto& caster = call.make<py::detail::make_caster<std::vector<py::object>>>();
  if (!caster.load(object, convert)) return false;
  std::vector<py::object>& objects = caster;
  items = {reinterpret_cast<Object* const*>(objects.data()), objects.size()};
  return true;
}

bool load_tuple(Call& call, Object* object, Items& items) {
  if (!PySequence_Check(object)) return false;
  Object* tuple = list_to_tuple(call, object);
  items = {PySequence_Fast_ITEMS(tuple), static_cast<size_t>(PyTuple_GET_SIZE(tuple))};
  return true;
}

Object* new_list(Call& call) { return call.own(PyList_New(0)); }
void append(Object* list, Object* item) { py::reinterpret_borrow<py::list>(list).append(py::handle(item)); }
Object* list_to_tuple(Call& call, Object* list) { return call.own(PySequence_Tuple(list)); }
Object* none() { return Py_None; }

Call& definitions() {
  static Call* forever = new Call;
  return *forever;
}

struct Function {
  struct Parameter {
    std::string name;
    Object* default_value;
  };

  std::string name, doc;
  Overload overload;
  std::vector<Parameter> parameters;

  std::string signature() const {
    std::string text = "(";
    for (size_t index = 0; index < overload.arity; ++index) {
      bool named = !parameters.empty();
      text += (index ? ", " : "") + (named ? parameters[index].name : "arg" + std::to_string(index));
      text += ": " + overload.type_names[index + 1](false);
      if (named && parameters[index].default_value) {
        text += " = " + py::repr(parameters[index].default_value).cast<std::string>();
      }
    }
    return text + ") -> " + overload.type_names[0](true);
  }

  // Null if the arguments don't fit.
  Object* call(Call& call, const py::args& positional, const py::kwargs& keywords, bool convert) const {
    c10::SmallVector<Object*, 24> arguments;
    for (py::handle argument : positional) arguments.push_back(argument.ptr());
    size_t keywords_used = 0;
    for (size_t index = arguments.size(); index < parameters.size(); ++index) {
      Object* given = PyDict_GetItemString(keywords.ptr(), parameters[index].name.c_str());
      if (!given && !parameters[index].default_value) return nullptr;
      keywords_used += given != nullptr;
      arguments.push_back(given ? given : parameters[index].default_value);
    }
    if (arguments.size() != overload.arity || keywords_used != keywords.size()) return nullptr;
    if (!overload.wrapped) return overload.invoke(call, overload.function, arguments.data(), convert);
    HANDLE_TH_ERRORS
    return overload.invoke(call, overload.function, arguments.data(), convert);
    END_HANDLE_TH_ERRORS_PYBIND
  }
};

namespace {

using Overloads = std::vector<Function>;

// What the module being filled has defined so far.
std::deque<Function> pending;

[[noreturn]] void refuse(const Overloads& overloads, const py::args& positional, const py::kwargs& keywords) {
  std::string text = overloads[0].name;
  text += "(): incompatible function arguments. The following argument types are supported:\n";
  for (size_t index = 0; index < overloads.size(); ++index) {
    text += "    " + std::to_string(index + 1) + ". " + overloads[index].signature() + "\n";
  }
  text += "\nInvoked with: ";
  const char* separator = "";
  for (py::handle argument : positional) {
    text += std::exchange(separator, ", ") + py::repr(argument).cast<std::string>();
  }
  separator = positional.empty() ? "kwargs: " : "; kwargs: ";
  for (auto [name, value] : keywords) {
    text += std::exchange(separator, ", ") + name.cast<std::string>() + "=" + py::repr(value).cast<std::string>();
  }
  throw py::type_error(text);
}

py::object dispatch(const Overloads& overloads, const py::args& positional, const py::kwargs& keywords) {
  // As in pybind11, an overload that needs no conversion goes before one that does.
  for (int convert = overloads.size() == 1; convert < 2; ++convert) {
    for (const Function& function : overloads) {
      Call call;
      if (Object* result = function.call(call, positional, keywords, convert)) {
        return py::reinterpret_borrow<py::object>(result);
      }
    }
  }
  refuse(overloads, positional, keywords);
}

struct Definition : PyModuleDef {
  void (*fill)(Object*);
};

int execute(Object* module) {
  try {
    pending.clear();
    static_cast<Definition*>(PyModule_GetDef(module))->fill(module);
    std::map<std::string, Overloads> by_name;
    for (const Function& function : pending) by_name[function.name].push_back(function);
    py::options options;
    options.disable_function_signatures();
    for (const auto& [name, overloads] : by_name) {
      std::string doc = name + overloads[0].signature() + "\n";
      if (!overloads[0].doc.empty()) doc += "\n" + overloads[0].doc + "\n";
      auto function = [overloads = overloads](const py::args& positional, const py::kwargs& keywords) {
        return dispatch(overloads, positional, keywords);
      };
      py::reinterpret_borrow<py::module_>(module).def(name.c_str(), function, doc.c_str());
    }
    return 0;
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_ImportError, error.what());
    return -1;
  }
}

}  // namespace

Function* define(const char* name, const Overload& overload) {
  return &pending.emplace_back(Function{name, "", overload, {}});
}

void name_parameter(Function* function, const char* name, Object* default_value) {
  function->parameters.push_back({name, default_value});
}

void document(Function* function, const char* text) { function->doc = text; }
void document(Object* module, const char* text) { py::handle(module).doc() = text; }

Object* module_definition(const char* name, void (*fill)(Object*)) {
  static PyModuleDef_Slot slots[] = {{Py_mod_exec, reinterpret_cast<void*>(execute)}, {0, nullptr}};
  return PyModuleDef_Init(new Definition{{PyModuleDef_HEAD_INIT, name, nullptr, 0, nullptr, slots}, fill});
}

}  // namespace kerneljudge
