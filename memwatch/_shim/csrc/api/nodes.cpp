// Reads autograd's nodes without giving them Python objects. memwatch/_holders/nodes.py says why.
// All of it is called with the GIL.
#include "torch/versions.h"

#if MEMWATCH_NODES_KEEP_OBJECTS

#define AT_PER_OPERATOR_HEADERS  // or the next line brings in every operator, and slows the build
#include <torch/csrc/autograd/variable.h>
#undef AT_PER_OPERATOR_HEADERS

#include <string>
#include <typeinfo>
#include <vector>

#include "api/bridge.h"
#include "base/python.h"

namespace memwatch::api {
namespace {

using torch::autograd::Node;
using NodePointer = c10::intrusive_ptr<Node>;

// torch's THPCppFunction. Its getters read nothing of it but the node.
struct NodeObject {
  ssize_t references;
  PythonObject* type;
  NodePointer node;
};

// Null for a leaf. The node, and so every node below it, lives for as long as the list `owner`.
Node* node_of(c10::TensorImpl* tensor, PythonObject* owner) {
  const auto* const meta = static_cast<torch::autograd::AutogradMeta*>(tensor->autograd_meta());
  if (meta == nullptr || !meta->grad_fn_) return nullptr;
  NodePointer node = meta->grad_fn_;
  const Object capsule(PyCapsule_New(node.get(), nullptr, [](PythonObject* own) {
    NodePointer::reclaim(static_cast<Node*>(PyCapsule_GetPointer(own, nullptr)));
  }));
  Node* const held = node.release();
  checked(PyList_Append(owner, capsule.get()));
  return held;
}

// As the compiler mangles it.
const char* node_class(Node* node) { return typeid(*node).name(); }

uint64_t node_number(Node* node) { return node->sequence_nr(); }

std::vector<Node*> node_children(Node* node) {
  std::vector<Node*> children;
  for (const auto& edge : node->next_edges()) children.push_back(edge.function.get());
  return children;
}

// Only for the node of a Python function, which has had its object from the start.
Object node_context(Node* node) {
  auto* const context = reinterpret_cast<PythonObject*>(node->pyobj_slot()->load_pyobj());
  return context ? Object::sharing(context) : tuple_of();
}

// `type` is the one that torch has for this node's class. It is asked through an object that the
// node never hears of. If the type's layout is not the known one, this gives an empty tuple.
Object node_attribute(Node* node, PythonObject* type, const std::string& name) {
  const Object object_bytes(PyObject_GetAttrString(type, "__basicsize__"));
  if (from_python<size_t>(object_bytes.get()) != sizeof(NodeObject)) return tuple_of();
  NodeObject object{1, type, node->getptr()};
  const auto* property = static_cast<PythonProperty*>(PyType_GetSlot(type, kPropertiesSlot));
  for (; property != nullptr && property->name != nullptr; ++property) {
    if (name == property->name) {
      return Object(property->get(reinterpret_cast<PythonObject*>(&object), property->closure));
    }
  }
  return tuple_of();
}

MEMWATCH_EXPORT(node_of, node_of, Gil::kHeld);
MEMWATCH_EXPORT(node_class, node_class, Gil::kHeld);
MEMWATCH_EXPORT(node_number, node_number, Gil::kHeld);
MEMWATCH_EXPORT(node_children, node_children, Gil::kHeld);
MEMWATCH_EXPORT(node_context, node_context, Gil::kHeld);
MEMWATCH_EXPORT(node_attribute, node_attribute, Gil::kHeld);

}  // namespace
}  // namespace memwatch::api

#endif
