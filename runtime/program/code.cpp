#include "runtime/program/code.h"

#include <algorithm>
#include <span>

namespace stillrun {
namespace {

using Kind = Instruction::Kind;

class Flattener {
 public:
  explicit Flattener(const Graph& graph) {
    for (const Value& value : graph.values) {
      code_.registers.push_back({value.constant});
      types_.push_back(value.type);
    }
    code_.parameters = graph.body.parameters;
    code_.result = graph.body.results[0];
    append(graph.body);
    note_read(code_.result);
    mark_specialized();
  }

  Code take() { return std::move(code_); }

 private:
  ValueId add_register(c10::TypePtr type, std::optional<c10::IValue> constant = std::nullopt) {
    code_.registers.push_back({std::move(constant)});
    types_.push_back(std::move(type));
    return static_cast<ValueId>(types_.size() - 1);
  }

  void note_read(ValueId id) {
    code_.registers[id].read = true;
    code_.registers[id].last_read = code_.end();
  }

  Position emit(Instruction instruction) {
    std::ranges::for_each(instruction.inputs, [&](ValueId id) { note_read(id); });
    for (const ValueId id : instruction.outputs) {
      Position& defined = code_.registers[id].defined;
      defined = defined == 0 ? code_.end() + 1 : defined;
    }
    code_.instructions.push_back(std::move(instruction));
    return code_.end() - 1;
  }

  void append_if(const Node& node) {
    const Position branch = emit({Kind::Branch, node.inputs});
    append(node.blocks[0]);
    emit({Kind::Move, node.blocks[0].results, node.outputs});
    const Position jump = emit({Kind::Jump});
    code_.instructions[branch].target = code_.end();
    append(node.blocks[1]);
    emit({Kind::Move, node.blocks[1].results, node.outputs});
    code_.instructions[jump].target = code_.end();
  }

  void append_loop(const Node& node) {
    const Block& body = node.blocks[0];
    const ValueId counter = body.parameters[0];
    const Values carried(body.parameters.begin() + 1, body.parameters.end());
    Values rebound = body.parameters;
    rebound[0] = add_register(c10::BoolType::get());

    Instruction start{Kind::Move, node.inputs, rebound};
    start.inputs[0] = add_register(c10::IntType::get(), 0);
    start.outputs.insert(start.outputs.begin(), counter);
    emit(std::move(start));
    const Position head = emit({Kind::LoopHead, {counter, node.inputs[0], rebound[0]}});
    append(body);
    emit({Kind::Move, body.results, rebound});
    const Position next = emit({Kind::LoopNext, {counter}, {}, head});
    for (Position position = head; position <= next; ++position) {
      code_.instructions[position].in_loop = true;
      for (const ValueId id : code_.instructions[position].inputs) {
        if (code_.registers[id].defined <= head) {
          code_.registers[id].last_read = next;  // The next trip reads it again.
        }
      }
    }
    code_.instructions[head].target = emit({Kind::Move, carried, node.outputs});
  }

  void append(const Block& block) {
    for (const Node& node : block.nodes) {
      if (node.kind == Node::Kind::If) {
        append_if(node);
      } else if (node.kind == Node::Kind::Loop) {
        append_loop(node);
      } else {
        const Kind kind = node.kind == Node::Kind::Call      ? Kind::Call
                          : node.kind == Node::Kind::GetAttr ? Kind::GetAttr
                                                             : Kind::SetAttr;
        emit({kind, node.inputs, node.outputs, 0, node.op, node.attribute});
      }
    }
  }

  /// Whether the instruction only passes numbers on, so that its outputs are made of its inputs.
  bool passes_numbers(const Instruction& instruction) const {
    const auto is_tensor = [&](ValueId id) { return types_[id]->kind() == c10::TypeKind::TensorType; };
    return instruction.kind == Kind::Call &&
           (!instruction.op->schema || instruction.op->name == c10::prim::NumToTensor ||
            (std::ranges::none_of(instruction.inputs, is_tensor) &&
             std::ranges::none_of(instruction.outputs, is_tensor)));
  }

  static bool takes_integers(const c10::TypePtr& type) {
    return type->kind() == c10::TypeKind::IntType || std::ranges::any_of(type->containedTypes(), takes_integers);
  }

  /// Whether the code from `position` on reads `if a != constant: raise`. Then `a` has one value in all good calls.
  bool is_guard(Position position) const {
    const std::span<const Instruction> rest = std::span(code_.instructions).subspan(position);
    const auto calls = [](const Instruction& instruction, c10::Symbol name) {
      return instruction.op && instruction.op->name == name;
    };
    if (rest.size() < 3 || !calls(rest[0], c10::aten::ne) || !code_.registers[rest[0].inputs[1]].constant ||
        rest[1].kind != Kind::Branch || rest[1].inputs[0] != rest[0].outputs[0]) {
      return false;
    }
    const auto after_message = std::ranges::find_if(
        rest.subspan(2), [](const Instruction& instruction) { return !instruction.op || !instruction.op->pure; });
    return after_message != rest.end() && calls(*after_message, c10::prim::RaiseException);
  }

  /// Plans are specialized on a number if it reaches an integer argument of a tensor operator, a count of trips, or a
  /// guard. A counter of a loop or a number kept as state does not, since each of its values would need a plan.
  void mark_specialized() {
    std::vector<bool> specialized(types_.size());
    std::vector<bool> varies(types_.size());
    std::vector<Values> sources(types_.size());
    std::vector<Values> derived(types_.size());
    const auto link = [&](ValueId from, ValueId to) {
      sources[to].push_back(from);
      derived[from].push_back(to);
    };
    for (Position position = 0; position < code_.end(); ++position) {
      const Instruction& instruction = code_.instructions[position];
      for (size_t i = 0; i < instruction.inputs.size(); ++i) {
        const ValueId input = instruction.inputs[i];
        if (instruction.kind == Kind::Move) {
          link(input, instruction.outputs[i]);
          varies[instruction.outputs[i]] = varies[instruction.outputs[i]] || is_back_edge(position);
        } else if (passes_numbers(instruction)) {
          std::ranges::for_each(instruction.outputs, [&](ValueId output) { link(input, output); });
        } else if (instruction.kind == Kind::Call && i < instruction.op->schema->arguments().size() &&
                   takes_integers(instruction.op->schema->arguments()[i].type())) {
          specialized[input] = true;
        }
      }
      if (instruction.kind == Kind::LoopHead) {
        varies[instruction.inputs[0]] = true;
        specialized[instruction.inputs[1]] = true;
      } else if (instruction.kind == Kind::GetAttr) {
        varies[instruction.outputs[0]] = true;
      } else if (is_guard(position)) {
        specialized[instruction.inputs[0]] = true;
      }
    }
    spread(specialized, sources);
    spread(varies, derived);
    for (ValueId id = 0; id < types_.size(); ++id) {
      code_.registers[id].specialized = specialized[id] && !varies[id];
    }
  }

  bool is_back_edge(Position move) const {
    return move + 1 < code_.end() && code_.instructions[move + 1].kind == Kind::LoopNext;
  }

  Code code_;
  std::vector<c10::TypePtr> types_;
};

}  // namespace

Code flatten(const Graph& graph) {
  return Flattener(graph).take();
}

}  // namespace stillrun
