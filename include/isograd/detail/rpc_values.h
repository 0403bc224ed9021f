#pragma once

// How <isograd/rpc.h> turns typed arguments into values that can travel. Not for direct use.

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <c10/util/Type.h>

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

namespace isograd::rpc {

template <typename T>
class Future;
template <typename T>
class RRef;

namespace detail {

using Values = std::vector<c10::IValue>;
using FuturePtr = c10::intrusive_ptr<c10::ivalue::Future>;

class Reference;
using ReferencePtr = std::shared_ptr<Reference>;

/// The base of `Box`, which holds an object of any C++ type inside an `IValue`.
struct Boxed : torch::CustomClassHolder {
  /// The value to send in this object's place. Unless overridden, it throws a `UsageError`.
  [[nodiscard]] virtual c10::IValue portable() const;
};

template <typename T>
struct Box final : Boxed {
  explicit Box(T content) : content(std::move(content)) {}
  T content;
};

template <typename T>
c10::IValue box(T content) {
  return c10::IValue::make_capsule(c10::make_intrusive<Box<T>>(std::move(content)));
}

/// The `T` that is boxed in `value`, or null if there is none. It lives as long as `value`.
template <typename T>
T* unbox(const c10::IValue& value) {
  auto* held = value.isCapsule() ? dynamic_cast<Box<T>*>(value.toCapsule().get()) : nullptr;
  return held != nullptr ? &held->content : nullptr;
}

/// These throw a `UsageError` for a value of another kind than the one that is wanted.
[[noreturn]] void refuse(const c10::IValue& value, const std::string& wanted);
c10::ArrayRef<c10::IValue> items_of(const c10::IValue& value,
                                    std::optional<std::size_t> count = {});

template <typename T, template <typename...> typename Template>
inline constexpr bool kIsA = false;
template <template <typename...> typename Template, typename... Arguments>
inline constexpr bool kIsA<Template<Arguments...>, Template> = true;

struct Convert {
  template <typename T>
  static c10::IValue to_value(T object) {  // NOLINT(performance-unnecessary-value-param)
    if constexpr (std::is_same_v<T, bool> || std::is_same_v<T, at::Tensor> ||
                  std::is_same_v<T, c10::IValue>) {
      return c10::IValue(std::move(object));
    } else if constexpr (std::is_integral_v<T>) {
      if (!std::in_range<std::int64_t>(+object)) {
        refuse(static_cast<double>(object), "an int of 64 bits");
      }
      return static_cast<std::int64_t>(object);
    } else if constexpr (std::is_floating_point_v<T>) {
      return static_cast<double>(object);
    } else if constexpr (std::is_convertible_v<T, std::string_view>) {
      return std::string(std::move(object));
    } else if constexpr (kIsA<T, std::optional>) {
      return object ? to_value(std::move(*object)) : c10::IValue();
    } else if constexpr (kIsA<T, std::vector>) {
      c10::List<c10::IValue> items(c10::AnyType::get());
      for (auto&& item : object) {
        items.push_back(to_value<typename T::value_type>(std::move(item)));
      }
      return items;
    } else if constexpr (kIsA<T, std::map>) {
      c10::Dict<c10::IValue, c10::IValue> items(c10::AnyType::get(), c10::AnyType::get());
      for (auto& [key, item] : object) {
        items.insert(to_value(key), to_value(std::move(item)));
      }
      return items;
    } else if constexpr (kIsA<T, std::tuple> || kIsA<T, std::pair>) {
      return c10::ivalue::Tuple::create(
          std::apply([](auto&... items) { return to_values(std::move(items)...); }, object));
    } else if constexpr (kIsA<T, RRef>) {
      return box(std::move(object.reference_));
    } else if constexpr (kIsA<T, Future>) {
      return object.future_;
    } else {
      return box(std::move(object));
    }
  }

  template <typename... Objects>
  static Values to_values(Objects... objects) {
    Values values;
    values.reserve(sizeof...(objects));
    (values.push_back(to_value(std::move(objects))), ...);
    return values;
  }

  template <typename T>
  static T from_value(const c10::IValue& value) {
    if constexpr (std::is_void_v<T>) {
      return;
    } else if constexpr (std::is_same_v<T, c10::IValue>) {
      return value;
    } else if constexpr (std::is_same_v<T, bool>) {
      return require(value.isBool(), value, "a bool").toBool();
    } else if constexpr (std::is_integral_v<T>) {
      const std::int64_t number = require(value.isInt(), value, "an int").toInt();
      require(std::cmp_equal(+static_cast<T>(number), number), value, "an int in its type's range");
      return static_cast<T>(number);
    } else if constexpr (std::is_floating_point_v<T>) {
      require(value.isDouble() || value.isInt(), value, "a number");
      return static_cast<T>(value.toScalar().toDouble());
    } else if constexpr (std::is_same_v<T, std::string> || std::is_same_v<T, std::string_view>) {
      return require(value.isString(), value, "a string").toStringRef();
    } else if constexpr (std::is_same_v<T, at::Tensor>) {
      return value.isNone() ? T() : require(value.isTensor(), value, "a tensor").toTensor();
    } else if constexpr (kIsA<T, std::optional>) {
      return value.isNone() ? T() : T(from_value<typename T::value_type>(value));
    } else if constexpr (kIsA<T, std::vector>) {
      T items;
      for (const c10::IValue& item : items_of(value)) {
        items.push_back(from_value<typename T::value_type>(item));
      }
      return items;
    } else if constexpr (kIsA<T, std::map>) {
      T items;
      for (const auto& item : require(value.isGenericDict(), value, "a dict").toGenericDict()) {
        items.emplace(from_value<typename T::key_type>(item.key()),
                      from_value<typename T::mapped_type>(item.value()));
      }
      return items;
    } else if constexpr (kIsA<T, std::tuple> || kIsA<T, std::pair>) {
      return from_values<T>(items_of(value, std::tuple_size_v<T>));
    } else if constexpr (kIsA<T, RRef>) {
      require(unbox<ReferencePtr>(value) != nullptr, value, "an RRef");
      return adopt<T>(*unbox<ReferencePtr>(value));
    } else {
      if (unbox<T>(value) == nullptr) {
        refuse(value, c10::demangle_type<T>());
      }
      return *unbox<T>(value);
    }
  }

  /// `values` must be as many as `Tuple` has elements.
  template <typename Tuple>
  static Tuple from_values(c10::ArrayRef<c10::IValue> values) {
    return [&]<std::size_t... Index>(std::index_sequence<Index...>) {
      return Tuple{from_value<std::tuple_element_t<Index, Tuple>>(values[Index])...};
    }(std::make_index_sequence<std::tuple_size_v<Tuple>>());
  }

  /// Makes an `RRef` or a `Future` from what it holds.
  template <typename Handle, typename Content>
  static Handle adopt(Content content) {
    return Handle(Convert(), std::move(content));
  }

 private:
  static const c10::IValue& require(bool holds, const c10::IValue& value, const char* wanted) {
    if (!holds) {
      refuse(value, wanted);
    }
    return value;  // NOLINT(bugprone-return-const-ref-from-parameter)
  }
};

}  // namespace detail
}  // namespace isograd::rpc
