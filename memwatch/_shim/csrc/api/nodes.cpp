// Reads autograd's nodes without giving them Python objects. memwatch/_holders/nodes.py says why.
// All of it is called with the GIL.
#include "torch/versions.h"

#if MEMWATCH_NODES_KEEP_OBJECTS

#define AT_PER_OPERATOR_HEADERS  // or the next line brings in every operator, and slows the build
#include <torch/csrc/autograd/variable.h>
#undef AT_PER_OPERATOR_HEADERS

#include <string_view>
#include <typeinfo>

#include "api/exporting.h"
#include "base/python.h"

namespace memwatch {
namespace {

using torch::autograd::Node;
using NodePointer = c10::intrusive_ptr<Node>;

// torch's THPCppFunction. Its getters read nothing of it but the node.
struct NodeObject {
  ssize_t references;
  PythonObject* type;
  NodePointer node;
};

}  // namespace

// Null for a leaf. The node, and so every node below it, lives for as long as the list `owner`.
MEMWATCH_EXPORT Node* memwatch_node_of(c10::TensorImpl* tensor, PythonObject* owner) noexcept {
  const auto* const meta = static_cast<torch::autograd::AutogradMeta*>(tensor->autograd_meta());
  if (meta == nullptr || !meta->grad_fn_) return nullptr;
  NodePointer node = meta->grad_fn_;
  PythonObject* const capsule = PyCapsule_New(node.get(), nullptr, [](PythonObject* own) {
    NodePointer::reclaim(static_cast<Node*>(PyCapsule_GetPointer(own, nullptr)));
  });
  if (capsule == nullptr) return nullptr;
  Node* const held = node.release();
  const bool is_owned = PyList_Append(owner, capsule) == 0;
  Py_DecRef(capsule);
  return is_owned ? held : nullptr;
}

MEMWATCH_EXPORT const char* memwatch_node_class(Node* node) noexcept {
  return typeid(*node).name();
}

MEMWATCH_EXPORT uint64_t memwatch_node_number(Node* node) noexcept { return node->sequence_nr(); }

MEMWATCH_EXPORT uint32_t memwatch_node_edges(Node* node) noexcept { return node->num_outputs(); }

MEMWATCH_EXPORT Node* memwatch_next_node(Node* node, uint32_t edge) noexcept {
  return node->next_edge(edge).function.get();
}

// Only for the node of a Python function, which has had its object from the start.
MEMWATCH_EXPORT PythonObject* memwatch_node_context(Node* node) noexcept {
  auto* const context = reinterpret_cast<PythonObject*>(node->pyobj_slot()->load_pyobj());
  Py_IncRef(context);
  return context ? context : PyTuple_New(0);
}

// `type` is the one that torch has for this node's class. It is asked through an object that the
// node never hears of.
MEMWATCH_EXPORT PythonObject* memwatch_node_attribute(Node* node, PythonObject* type,
                                                      const char* name) noexcept {
  NodeObject object{1, type, node->getptr()};
  const auto* property = static_cast<PythonProperty*>(PyType_GetSlot(type, kPropertiesSlot));
  for (; property != nullptr && property->name != nullptr; ++property) {
    if (std::string_view(name) == property->name) {
      return property->get(reinterpret_cast<PythonObject*>(&object), property->closure);
    }
  }
  return PyTuple_New(0);
}

}  // namespace memwatch

#endif
