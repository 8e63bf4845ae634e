#include "runtime/program/passes/passes.h"

namespace stillrun {
namespace {

bool is_silent(const Node& node) {
  if (node.kind == Node::Kind::If) {
    return node.blocks[0].nodes.empty() && node.blocks[1].nodes.empty();
  }
  return node.kind == Node::Kind::GetAttr ||
         (node.op && (node.op->name == c10::prim::ListConstruct || node.op->name == c10::prim::TupleConstruct));
}

void sweep(Block& block, std::vector<bool>& read) {
  const auto mark = [&](ValueId id) { read[id] = true; };
  std::ranges::for_each(block.results, mark);
  std::vector<Node> kept;
  for (auto node = block.nodes.rbegin(); node != block.nodes.rend(); ++node) {
    for (Block& inner : node->blocks) {
      sweep(inner, read);
    }
    if (!is_silent(*node) || std::ranges::any_of(node->outputs, [&](ValueId id) { return read[id]; })) {
      std::ranges::for_each(node->inputs, mark);
      kept.push_back(std::move(*node));
    }
  }
  std::ranges::reverse(kept);
  block.nodes = std::move(kept);
}

}  // namespace

void remove_dead_code(Graph& graph) {
  std::vector<bool> read(graph.values.size());
  sweep(graph.body, read);
  for (ValueId id = 0; id < read.size(); ++id) {
    if (!read[id]) {
      graph.values[id].constant.reset();
    }
  }
}

}  // namespace stillrun
