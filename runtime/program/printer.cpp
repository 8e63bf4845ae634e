#include <ATen/core/class_type.h>

#include <charconv>
#include <iomanip>
#include <sstream>

#include "ops/tensor/header.h"
#include "runtime/program/nesting.h"
#include "runtime/program/text.h"

namespace stillrun {
namespace {

bool can_print(const c10::IValue& value) {
  if (value.isList() || value.isTuple()) {
    bool all = true;
    for_each_child(value, [&](const c10::IValue& child) { all = all && can_print(child); });
    return all;
  }
  return value.isTensor() ? is_plain(value.toTensor())
                          : value.isScalar() || value.isString() || value.isDevice() || value.isNone();
}

/// The fewest digits that read back as the same number.
std::string digits_of(double number) {
  std::array<char, 32> buffer{};
  return {buffer.data(), std::to_chars(buffer.data(), buffer.data() + buffer.size(), number).ptr};
}

class Printer {
 public:
  explicit Printer(std::vector<at::Tensor>& tensors) : tensors_(tensors) {}

  std::string text() const { return out_.str(); }

  void print_attributes(const c10::ivalue::Object& root) {
    for (size_t slot = 0; slot < root.slots().size(); ++slot) {
      const std::string& name = root.type()->getAttributeName(slot);
      if (can_print(root.getSlot(slot))) {
        out_ << "attribute " << std::quoted(name) << ' ';
        print_typed(root.type()->getAttribute(slot), root.getSlot(slot));
      } else {
        out_ << "object " << std::quoted(name) << '\n';
      }
    }
  }

  void print(const Graph& graph) {
    graph_ = &graph;
    out_ << "method " << std::quoted(graph.schema.name()) << " (";
    for (size_t i = 0; i < std::min(graph.body.parameters.size(), graph.schema.arguments().size()); ++i) {
      const c10::Argument& argument = graph.schema.arguments()[i];
      out_ << (i ? ", %" : "%") << graph.body.parameters[i] << ' ' << std::quoted(argument.name()) << ' '
           << argument.type()->annotation_str();
    }
    out_ << ") {\n";
    for (ValueId id = 1; id < graph.values.size(); ++id) {
      if (const Value& value = graph.values[id]; value.constant) {
        out_ << "  %" << id << " = constant ";
        print_typed(value.type, *value.constant);
      }
    }
    print_rest(graph.body, "");
    out_ << '\n';
  }

 private:
  void print_typed(const c10::TypePtr& type, const c10::IValue& value) {
    out_ << type->annotation_str() << ' ';
    print(value);
    out_ << '\n';
  }

  void print(const c10::IValue& value) {
    if (!can_print(value)) {
      out_ << "...";
    } else if (value.isTensor()) {
      out_ << tensors_.size();
      tensors_.push_back(value.toTensor());
    } else if (value.isDouble()) {
      out_ << digits_of(value.toDouble());
    } else if (value.isComplexDouble()) {
      out_ << '(' << digits_of(value.toComplexDouble().real()) << ", " << digits_of(value.toComplexDouble().imag())
           << ')';
    } else if (value.isString() || value.isDevice()) {
      out_ << std::quoted(value.isString() ? value.toStringRef() : value.toDevice().str());
    } else if (is_container(value)) {
      const char* separator = "";
      out_ << '(';
      for_each_child(value, [&](const c10::IValue& child) {
        out_ << std::exchange(separator, ", ");
        print(child);
      });
      out_ << ')';
    } else {
      out_ << value;
    }
  }

  static std::string names(const Values& values) { return values.empty() ? "" : "%" + c10::Join(", %", values); }

  void print_call(const Node& node) {
    const ops::Operator& op = *node.op;
    if (op.name == c10::prim::ListConstruct) {
      out_ << "list " << graph_->values[node.outputs[0]].type->containedType(0)->annotation_str();
    } else {
      out_ << "call " << op.name.toQualString();
    }
    if (op.is_dispatched) {
      out_ << '.' << (op.schema->overload_name().empty() ? "default" : op.schema->overload_name());
    }
    out_ << " (" << names(node.inputs) << ')';
    if (const std::string origin = op.origin ? op.origin() : ""; !origin.empty()) {
      out_ << " at " << std::quoted(origin);
    }
  }

  void print(const Node& node, const std::string& indent) {
    out_ << indent << names(node.outputs) << (node.outputs.empty() ? "" : " = ");
    if (node.op) {
      print_call(node);
    } else if (node.kind == Node::Kind::GetAttr || node.kind == Node::Kind::SetAttr) {
      out_ << (node.kind == Node::Kind::GetAttr ? "get " : "set ") << names(node.inputs) << ' '
           << std::quoted(node.attribute);
    } else if (node.kind == Node::Kind::If) {
      out_ << "if " << names(node.inputs);
    } else {
      out_ << "loop (" << names(node.inputs) << ')';
    }
    for (const Block& block : node.blocks) {
      out_ << (&block == node.blocks.data() ? "" : " else")
           << (block.parameters.empty() ? "" : " (" + names(block.parameters) + ")") << " {\n";
      print_rest(block, indent);
    }
    out_ << '\n';
  }

  /// What follows the block's opening brace.
  void print_rest(const Block& block, const std::string& indent) {
    for (const Node& node : block.nodes) {
      print(node, indent + "  ");
    }
    out_ << indent << "} (" << names(block.results) << ')';
  }

  std::vector<at::Tensor>& tensors_;
  const Graph* graph_ = nullptr;
  std::ostringstream out_;
};

}  // namespace

std::vector<size_t> slots_without_text(const Program& program) {
  std::vector<size_t> slots;
  for (size_t slot = 0; slot < program.root->slots().size(); ++slot) {
    if (!can_print(program.root->getSlot(slot))) {
      slots.push_back(slot);
    }
  }
  return slots;
}

std::string to_text(const Program& program, std::vector<at::Tensor>& tensors) {
  Printer printer(tensors);
  printer.print_attributes(*program.root);
  std::ranges::for_each(program.methods, [&](const Graph& graph) { printer.print(graph); });
  return printer.text();
}

std::string to_text(const Graph& graph) {
  std::vector<at::Tensor> tensors;
  Printer printer(tensors);
  printer.print(graph);
  return printer.text();
}

}  // namespace stillrun
