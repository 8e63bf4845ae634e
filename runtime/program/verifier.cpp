#include "runtime/program/program.h"
#include "runtime/program/text.h"

namespace stillrun {
namespace {

class Verifier {
 public:
  Verifier(const Graph& graph, std::string_view after) : graph_(graph), after_(after), scopes_(graph.values.size()) {}

  void run() {
    check(graph_.body.parameters.size() == graph_.schema.arguments().size() && graph_.body.results.size() == 1,
          "the body does not fit the signature");
    visit(graph_.body);
  }

 private:
  enum class Scope : uint8_t { Ahead, Open, Closed };

  void check(bool holds, const char* fault) const {
    TORCH_CHECK(holds, "stillrun: the program is invalid after ", after_, ": ", fault, "\n", to_text(graph_));
  }

  void use(const Values& values) const {
    for (const ValueId id : values) {
      check(graph_.values[id].constant || scopes_[id] == Scope::Open, "a value is used outside its scope");
    }
  }

  void define(const Values& values, std::vector<ValueId>& defined) {
    for (const ValueId id : values) {
      check(!graph_.values[id].constant && std::exchange(scopes_[id], Scope::Open) == Scope::Ahead,
            "a value is defined twice");
      defined.push_back(id);
    }
  }

  static bool is_well_formed(const Node& node) {
    const auto has_form = [](const Block& block, size_t parameters, size_t results) {
      return block.parameters.size() == parameters && block.results.size() == results;
    };
    const size_t inputs = node.inputs.size();
    const size_t outputs = node.outputs.size();
    switch (node.kind) {
      case Node::Kind::Call:
        return node.op && node.op->access.size() == inputs && node.blocks.empty();
      case Node::Kind::GetAttr:
        return inputs == 1 && outputs == 1;
      case Node::Kind::SetAttr:
        return inputs == 2 && outputs == 0;
      case Node::Kind::If:
        return inputs == 1 && node.blocks.size() == 2 && has_form(node.blocks[0], 0, outputs) &&
               has_form(node.blocks[1], 0, outputs);
      case Node::Kind::Loop:
        return inputs == outputs + 2 && node.blocks.size() == 1 && has_form(node.blocks[0], outputs + 1, outputs + 1);
    }
    return false;
  }

  void visit(const Block& block) {
    std::vector<ValueId> defined;
    define(block.parameters, defined);
    for (const Node& node : block.nodes) {
      check(is_well_formed(node), "a node has the wrong number of inputs, outputs or blocks");
      use(node.inputs);
      std::ranges::for_each(node.blocks, [&](const Block& inner) { visit(inner); });
      define(node.outputs, defined);
    }
    use(block.results);
    std::ranges::for_each(defined, [&](ValueId id) { scopes_[id] = Scope::Closed; });
  }

  const Graph& graph_;
  std::string_view after_;
  std::vector<Scope> scopes_;
};

}  // namespace

void verify(const Graph& graph, std::string_view after) {
  Verifier(graph, after).run();
}

}  // namespace stillrun
