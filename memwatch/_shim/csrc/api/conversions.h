// Converts between C++ values and Python objects. Everything here needs the GIL.
//
//   C++                            from Python                  to Python
//   bool                           any object, by its truth     bool
//   an integer or an enum          int                          int
//   a pointer                      an address, as an int        an int, or None for null
//   std::string                    what os.fsencode() takes     str
//   Text                           any str
//   Bytes                          bytes                        bytes
//   std::optional                  None, or the value           None, or the value
//   std::vector                    any iterable                 list
//   std::map                                                    dict
//   std::tuple, std::array                                      tuple
//   Figures                                                     a tuple, by SNAPSHOT_STATISTICS
//   a struct with MEMWATCH_FIELDS                               a named tuple
//   PythonObject*, Object          any object, borrowed         any object, owned
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "base/python.h"
#include "figures.h"

namespace memwatch::api {

// Thrown once Python's own exception has been set.
struct PythonError {};

[[noreturn]] inline void raise_in_python(PythonObject* type, const char* message) {
  PyErr_SetString(type, message);
  throw PythonError();
}

// Owns one reference.
class Object {
 public:
  // Takes the result of a call of Python's API, which is null if the call has failed.
  explicit Object(PythonObject* owned) : object_(owned) {
    if (owned == nullptr) throw PythonError();
  }
  Object(Object&& other) noexcept : object_(other.release()) {}
  // A finalizing Python ends a daemon thread by unwinding its stack, without the GIL.
  ~Object() {
    if (object_ != nullptr && !is_finalizing()) Py_DecRef(object_);
  }

  static Object sharing(PythonObject* borrowed) {
    Py_IncRef(borrowed);
    return Object(borrowed);
  }
  static Object imported(const char* module, const char* name) {
    return Object(PyObject_GetAttrString(Object(PyImport_ImportModule(module)).get(), name));
  }

  PythonObject* get() const noexcept { return object_; }
  PythonObject* release() noexcept { return std::exchange(object_, nullptr); }

 private:
  PythonObject* object_;
};

struct Bytes {
  std::string data;
};

// A string for people to read. Lone surrogates are escaped.
struct Text {
  std::string utf8;

  // Never in the middle of a character.
  std::string cut_to(size_t max_bytes) const {
    size_t size = max_bytes;
    while (size < utf8.size() && (utf8[size] & 0xc0) == 0x80) --size;
    return utf8.substr(0, size);
  }
};

template <class Value, template <class...> class Template>
constexpr bool kIsA = false;
template <template <class...> class Template, class... Arguments>
constexpr bool kIsA<Template<Arguments...>, Template> = true;

template <class Value, class = void>
constexpr bool kHasFields = false;
template <class Value>
constexpr bool kHasFields<Value, std::void_t<decltype(Value::kFieldNames)>> = true;

// Python's API reports a failure as -1.
template <class Number>
Number checked(Number result) {
  if (result == static_cast<Number>(-1) && PyErr_Occurred() != nullptr) throw PythonError();
  return result;
}

template <class Integer, class Wide>
Integer narrowed(Wide wide) {
  const auto narrow = static_cast<Integer>(checked(wide));
  if (narrow != wide) raise_in_python(PyExc_OverflowError, "An int is too large for the shim.");
  return narrow;
}

inline std::string content_of(PythonObject* bytes) {
  char* data = nullptr;
  ssize_t size = 0;
  checked(PyBytes_AsStringAndSize(bytes, &data, &size));
  return std::string(data, size);
}

template <class Value>
Value from_python(PythonObject* object) {
  if constexpr (std::is_same_v<Value, PythonObject*>) {
    return object;
  } else if constexpr (std::is_same_v<Value, bool>) {
    return checked(PyObject_IsTrue(object)) != 0;
  } else if constexpr (std::is_signed_v<Value>) {
    return narrowed<Value>(PyLong_AsLongLong(object));
  } else if constexpr (std::is_unsigned_v<Value>) {
    return narrowed<Value>(PyLong_AsUnsignedLongLong(object));
  } else if constexpr (std::is_enum_v<Value>) {
    return static_cast<Value>(from_python<std::underlying_type_t<Value>>(object));
  } else if constexpr (std::is_pointer_v<Value>) {
    static_assert(!std::is_same_v<Value, const char*>, "take a std::string");
    return reinterpret_cast<Value>(from_python<uintptr_t>(object));
  } else if constexpr (std::is_same_v<Value, std::string>) {
    PythonObject* encoded = nullptr;
    PyUnicode_FSConverter(object, &encoded);
    return content_of(Object(encoded).get());
  } else if constexpr (std::is_same_v<Value, Text>) {
    const Object encoded(PyUnicode_AsEncodedString(object, "utf-8", "backslashreplace"));
    return {content_of(encoded.get())};
  } else if constexpr (std::is_same_v<Value, Bytes>) {
    return {content_of(object)};
  } else if constexpr (kIsA<Value, std::optional>) {
    if (object == &_Py_NoneStruct) return std::nullopt;
    return from_python<typename Value::value_type>(object);
  } else {
    static_assert(kIsA<Value, std::vector>, "this type cannot be an argument of an export");
    const Object items(PySequence_Tuple(object));
    Value values;
    for (ssize_t index = 0; index < PyTuple_Size(items.get()); ++index) {
      PythonObject* const item = PyTuple_GetItem(items.get(), index);
      values.push_back(from_python<typename Value::value_type>(item));
    }
    return values;
  }
}

template <class Value>
Object to_python(const Value& value);

// The items come first: making one can run Python, which must not see a tuple that is half filled.
template <class... Items>
Object tuple_of(const Items&... items) {
  return Object(PyTuple_Pack(sizeof...(items), to_python(items).get()...));
}

template <class Struct>
Object named_tuple_of(const Struct& value) {
  static PythonObject* type = nullptr;  // the GIL guards it, where a static's guard could deadlock
  if (type == nullptr) {
    const Object make = Object::imported("collections", "namedtuple");
    const Object arguments = tuple_of("Struct", Struct::kFieldNames);
    type = Object(PyObject_CallObject(make.get(), arguments.get())).release();
  }
  return Object(PyObject_CallObject(type, to_python(value.fields()).get()));
}

template <class Value>
Object to_python(const Value& value) {
  if constexpr (std::is_same_v<Value, Object>) {
    return Object::sharing(value.get());
  } else if constexpr (std::is_same_v<Value, bool>) {
    return Object(PyBool_FromLong(value));
  } else if constexpr (std::is_signed_v<Value> || std::is_enum_v<Value>) {
    return Object(PyLong_FromLongLong(static_cast<int64_t>(value)));
  } else if constexpr (std::is_unsigned_v<Value>) {
    return Object(PyLong_FromUnsignedLongLong(value));
  } else if constexpr (std::is_convertible_v<Value, std::string_view>) {
    const std::string_view text = value;
    return Object(PyUnicode_DecodeUTF8(text.data(), text.size(), "replace"));
  } else if constexpr (std::is_pointer_v<Value>) {
    return value ? to_python(reinterpret_cast<uintptr_t>(value)) : Object::sharing(&_Py_NoneStruct);
  } else if constexpr (std::is_same_v<Value, Bytes>) {
    return Object(PyBytes_FromStringAndSize(value.data.data(), value.data.size()));
  } else if constexpr (kIsA<Value, std::optional>) {
    return value ? to_python(*value) : Object::sharing(&_Py_NoneStruct);
  } else if constexpr (kIsA<Value, std::vector>) {
    Object list(PyList_New(0));
    for (const auto& item : value) checked(PyList_Append(list.get(), to_python(item).get()));
    return list;
  } else if constexpr (kIsA<Value, std::map>) {
    Object dict(PyDict_New());
    for (const auto& [key, item] : value) {
      checked(PyDict_SetItem(dict.get(), to_python(key).get(), to_python(item).get()));
    }
    return dict;
  } else if constexpr (std::is_same_v<Value, Figures>) {
    return to_python(value.values());
  } else if constexpr (kHasFields<Value>) {
    return named_tuple_of(value);
  } else {
    return std::apply([](const auto&... items) { return tuple_of(items...); }, value);
  }
}

}  // namespace memwatch::api
