// The part of pybind11's interface that candidates use, without its templates, which take five seconds to compile.
// Anything else fails to compile here, and the source then gets the real pybind11.
#pragma once

#include "bridge.h"

namespace kerneljudge {

template <class T>
struct Caster;

#define KERNELJUDGE_CASTER(T)                                                                                   \
  template <>                                                                                                   \
  struct Caster<T> : Leaf<T> {                                                                                  \
    T* value;                                                                                                   \
    bool load(Call& call, Object* object, bool convert) { return (value = Leaf::load(call, object, convert)); } \
    T& get() { return *value; }                                                                                 \
  };
KERNELJUDGE_LEAVES(KERNELJUDGE_CASTER)
#undef KERNELJUDGE_CASTER

template <>
struct Caster<void> {
  static std::string name(bool) { return "None"; }
};

template <class T>
struct Caster<std::optional<T>> {
  std::optional<T> value;
  std::optional<T>& get() { return value; }

  bool load(Call& call, Object* object, bool convert) {
    if (object == none()) return true;
    Caster<T> item;
    if (!item.load(call, object, convert)) return false;
    value.emplace(std::move(item.get()));
    return true;
  }
  static Object* cast(Call& call, const std::optional<T>& value) {
    return value ? Caster<T>::cast(call, *value) : none();
  }
  static std::string name(bool as_result) { return Caster<T>::name(as_result).append(" | None"); }
};

template <class T>
struct Caster<std::vector<T>> {
  std::vector<T> value;
  std::vector<T>& get() { return value; }

  bool load(Call& call, Object* object, bool convert) {
    Items items;
    if (!load_list(call, object, convert, items)) return false;
    for (size_t index = 0; index < items.size; ++index) {
      Caster<T> item;
      if (!item.load(call, items.objects[index], convert)) return false;
      value.push_back(std::move(item.get()));
    }
    return true;
  }
  static Object* cast(Call& call, const std::vector<T>& value) {
    Object* list = new_list(call);
    for (const T& item : value) append(list, Caster<T>::cast(call, item));
    return list;
  }
  static std::string name(bool as_result) {
    return Caster<T>::name(as_result).insert(0, as_result ? "list[" : "collections.abc.Sequence[").append("]");
  }
};

// Casters side by side; a std::tuple of them would cost more to compile than all the rest.
template <size_t index, class T>
struct Slot : Caster<T> {};

template <class Indices, class... T>
struct Slots;

template <size_t... index, class... T>
struct Slots<std::index_sequence<index...>, T...> : Slot<index, std::decay_t<T>>... {
  bool load_all(Call& call, Object* const* objects, bool convert) {
    return (this->Slot<index, std::decay_t<T>>::load(call, objects[index], convert) && ...);
  }
  template <class Function>
  decltype(auto) pass_to(Function function) {
    return function(static_cast<T&&>(this->Slot<index, std::decay_t<T>>::get())...);
  }
};

template <class Tuple, class... T>
struct TupleCaster {
  std::optional<Tuple> value;
  Tuple& get() { return *value; }

  bool load(Call& call, Object* object, bool convert) {
    Items items;
    Slots<std::index_sequence_for<T...>, T...> slots;
    if (!load_tuple(call, object, items) || items.size != sizeof...(T)) return false;
    if (!slots.load_all(call, items.objects, convert)) return false;
    slots.pass_to([this](T&&... item) { value.emplace(std::move(item)...); });
    return true;
  }
  static Object* cast(Call& call, const Tuple& value) {
    Object* list = new_list(call);
    std::apply([&](const T&... item) { (append(list, Caster<T>::cast(call, item)), ...); }, value);
    return list_to_tuple(call, list);
  }
  static std::string name(bool as_result) {
    std::string names;
    (names.append(names.empty() ? "" : ", ").append(Caster<T>::name(as_result)), ...);
    return names.insert(0, "tuple[").append("]");
  }
};

template <class... T>
struct Caster<std::tuple<T...>> : TupleCaster<std::tuple<T...>, T...> {};

template <class First, class Second>
struct Caster<std::pair<First, Second>> : TupleCaster<std::pair<First, Second>, First, Second> {};

template <class Result, class... Parameter>
struct Bound {
  Result (*function)(Parameter...);
  bool wrapped;

  static constexpr std::string (*type_names[])(bool) = {
      Caster<std::decay_t<Result>>::name, Caster<std::decay_t<Parameter>>::name...};

  static Object* invoke(Call& call, void (*erased)(), Object* const* arguments, bool convert) {
    Slots<std::index_sequence_for<Parameter...>, Parameter...> slots;
    if (!slots.load_all(call, arguments, convert)) return nullptr;
    auto function = reinterpret_cast<Result (*)(Parameter...)>(erased);
    if constexpr (std::is_void_v<Result>) {
      slots.pass_to(function);
      return none();
    } else {
      return Caster<std::decay_t<Result>>::cast(call, slots.pass_to(function));
    }
  }
};

template <class Result, class... Parameter>
Bound<Result, Parameter...> bound(Result (*function)(Parameter...), bool wrapped) {
  return {function, wrapped};
}

// What the source sees as pybind11.
namespace api {

struct none {};

struct arg {
  const char* name;
  Object* default_value = nullptr;

  explicit arg(const char* name) : name(name) {}
  arg operator=(none) { return with(kerneljudge::none()); }
  arg operator=(std::nullopt_t) { return with(kerneljudge::none()); }
  arg operator=(const char* text) { return *this = std::string(text); }
  template <class T>
  arg operator=(const T& value) { return with(Caster<T>::cast(definitions(), value)); }

 private:
  arg with(Object* value) {
    default_value = value;
    return *this;
  }
};

class module_ {
  Object* module;

  struct Doc {
    Object* module;
    void operator=(const char* text) { document(module, text); }
  };
  static void add(Function* function, const char* text) { document(function, text); }
  static void add(Function* function, const arg& named) { name_parameter(function, named.name, named.default_value); }

 public:
  explicit module_(Object* module) : module(module) {}
  Doc doc() { return {module}; }

  template <class Result, class... Parameter, class... Extra>
  module_& def(const char* name, Bound<Result, Parameter...> target, const Extra&... extra) {
    constexpr size_t named = (0 + ... + std::is_same_v<Extra, arg>);
    static_assert(named == 0 || named == sizeof...(Parameter));
    auto erased = reinterpret_cast<void (*)()>(target.function);
    Function* function =
        define(name, {erased, target.invoke, target.type_names, sizeof...(Parameter), target.wrapped});
    (add(function, extra), ...);
    return *this;
  }

  // A function, or a lambda that captures nothing.
  template <class Target, class... Extra>
  module_& def(const char* name, Target target, const Extra&... extra) {
    return def(name, bound(+target, false), extra...);
  }
};

using module = module_;

}  // namespace api
}  // namespace kerneljudge

#define KERNELJUDGE_MODULE(name, variable)                                      \
  static void kerneljudge_fill(kerneljudge::api::module_&);                     \
  extern "C" __attribute__((visibility("default"))) _object* PyInit_##name() {  \
    return kerneljudge::module_definition(#name, [](_object* module) {          \
      kerneljudge::api::module_ wrapper(module);                                \
      kerneljudge_fill(wrapper);                                                \
    });                                                                         \
  }                                                                             \
  void kerneljudge_fill(kerneljudge::api::module_& variable)
