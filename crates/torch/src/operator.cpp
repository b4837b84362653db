// Calls any operator of libtorch's dispatcher by name. operator.rs declares and wraps each function.

#include <ATen/ScalarOps.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include "attempt.h"

namespace {

using c10::IValue;
using c10::TypeKind;

enum class Tag : int32_t { Default, None, Tensor, Int, Float, Bool, Text, Device, List };

// A list is followed by its items.
struct Item {
  Tag tag;
  // This is the number, the GPU's index or -1, or the length of a text or a list.
  int64_t integer = 0;
  double number = 0;
  const void* pointer = nullptr;
};

using Emit = void (*)(void* closure, const Item* item);

c10::Scalar scalar(const Item& item) {
  switch (item.tag) {
    case Tag::Int: return item.integer;
    case Tag::Float: return item.number;
    case Tag::Bool: return item.integer != 0;
    default: TORCH_CHECK(false, "a number is needed");
  }
}

IValue enumerator(const Item& item, int64_t count) {
  TORCH_CHECK(item.tag == Tag::Int && item.integer >= 0 && item.integer < count, "the value is out of range");
  return item.integer;
}

IValue convert(const Item*& cursor, const c10::TypePtr& type, std::optional<int32_t> length);

// One number stands for all items of a list of a fixed length, as for a convolution's stride.
IValue convert_list(const Item*& cursor, const c10::TypePtr& element, std::optional<int32_t> length) {
  // libtorch compares some types by their address, so these two lists must have its own.
  auto list = element->kind() == TypeKind::OptionalType
                  ? c10::impl::toList(c10::List<std::optional<at::Tensor>>())
                  : c10::impl::GenericList(element->kind() == TypeKind::SymIntType ? c10::IntType::get() : element);
  if (cursor->tag != Tag::List) {
    TORCH_CHECK(length.has_value(), "a list is needed");
    list.resize(*length, convert(cursor, element, std::nullopt));
    return list;
  }
  for (int64_t left = (cursor++)->integer; left > 0; --left) {
    list.push_back(convert(cursor, element, std::nullopt));
  }
  return list;
}

// Makes the conversions that Python's bindings make. Kernels trust their arguments' types, so all are checked.
IValue convert(const Item*& cursor, const c10::TypePtr& type, std::optional<int32_t> length) {
  if (const auto* optional = type->castRaw<c10::OptionalType>()) {
    if (cursor->tag != Tag::None) {
      return convert(cursor, optional->getElementType(), length);
    }
    ++cursor;
    return {};
  }
  if (const auto* list = type->castRaw<c10::ListType>()) {
    return convert_list(cursor, list->getElementType(), length);
  }
  const Item& item = *cursor++;
  switch (type->kind()) {
    case TypeKind::TensorType:
      // A wrapped number does not take part in type promotion as a tensor would.
      return item.tag == Tag::Tensor ? *static_cast<const at::Tensor*>(item.pointer)
                                     : at::native::wrapped_scalar_tensor(scalar(item));
    case TypeKind::IntType:
    case TypeKind::SymIntType:
      TORCH_CHECK(item.tag == Tag::Int || item.tag == Tag::Bool, "a whole number is needed");
      return item.integer;
    case TypeKind::FloatType: return scalar(item).toDouble();
    case TypeKind::BoolType: return scalar(item).toBool();
    case TypeKind::NumberType: return scalar(item);
    case TypeKind::ScalarTypeType: return enumerator(item, static_cast<int64_t>(c10::ScalarType::Undefined));
    case TypeKind::LayoutType: return enumerator(item, static_cast<int64_t>(c10::Layout::NumOptions));
    case TypeKind::MemoryFormatType: return enumerator(item, static_cast<int64_t>(c10::MemoryFormat::NumOptions));
    case TypeKind::StringType:
      TORCH_CHECK(item.tag == Tag::Text, "a text is needed");
      return std::string(static_cast<const char*>(item.pointer), item.integer);
    case TypeKind::DeviceObjType:
      TORCH_CHECK(item.tag == Tag::Device, "a device is needed");
      return item.integer < 0 ? c10::Device(c10::kCPU) : c10::Device(c10::kCUDA, item.integer);
    default: TORCH_CHECK(false, "no value can be given for a ", type->str());
  }
}

void emit_value(const IValue& value, void* closure, Emit emit) {
  Item item{Tag::None};
  if (value.isTensor()) {
    item = value.toTensor().defined() ? Item{Tag::Tensor, 0, 0, new at::Tensor(value.toTensor())} : item;
  } else if (value.isInt()) {
    item = {Tag::Int, value.toInt()};
  } else if (value.isDouble()) {
    item = {Tag::Float, 0, value.toDouble()};
  } else if (value.isBool()) {
    item = {Tag::Bool, value.toBool()};
  } else if (value.isList()) {
    item = {Tag::List, static_cast<int64_t>(value.toListRef().size())};
  } else {
    TORCH_CHECK(value.isNone(), "it returns a ", value.tagKind(), ", which a graph cannot hold");
  }
  emit(closure, &item);
  if (value.isList()) {
    for (const auto& inner : value.toListRef()) {
      emit_value(inner, closure, emit);
    }
  }
}

}  // namespace

extern "C" {

// Returns null if there is no such operator. `visit` gets each argument's name, and whether it has a default.
const c10::OperatorHandle* epochflow_find_operator(const char* name, const char* overload, void* closure,
                                                   void (*visit)(void*, const char*, bool)) noexcept {
  const auto op = c10::Dispatcher::singleton().findSchema({name, overload});
  if (!op) {
    return nullptr;
  }
  for (const auto& argument : op->schema().arguments()) {
    visit(closure, argument.name().c_str(), argument.default_value().has_value());
  }
  return new c10::OperatorHandle(*op);
}

void epochflow_free_operator(const c10::OperatorHandle* op) noexcept { delete op; }

// `items` has a value for each argument. `emit` gets each result, and owns its tensors.
const char* epochflow_call_operator(const c10::OperatorHandle* op, const Item* items, void* closure,
                                    Emit emit) noexcept {
  return attempt([&] {
    c10::Stack stack;
    stack.reserve(op->schema().arguments().size());
    for (const auto& argument : op->schema().arguments()) {
      if (items->tag == Tag::Default) {
        stack.push_back(argument.default_value().value());
        ++items;
        continue;
      }
      try {
        stack.push_back(convert(items, argument.real_type(), argument.N()));
      } catch (const c10::Error& error) {
        TORCH_CHECK(false, "for its argument ", argument.name(), ", ", error.msg());
      }
    }
    op->callBoxed(stack);
    for (const auto& result : stack) {
      emit_value(result, closure, emit);
    }
  });
}
}
