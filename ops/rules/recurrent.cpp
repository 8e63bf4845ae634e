// `nn.LSTM` and `nn.GRU`: for each layer and direction, one product on the whole sequence, then a loop of the rest.

#include "ops/lowering/formula.h"
#include "ops/lowering/registry.h"
#include "ops/rules/products.h"

namespace stillrun::ops {
namespace {

/// One direction of one layer.
struct Cell {
  TensorView input_weight, state_weight, input_bias, state_bias;
  TensorView h, c;  // [batch, width], overwritten by each trip. A GRU has no `c`.
};

/// Emits one trip, and gives the new `h` and `c`. `from_input` is [batch, gates * width].
std::pair<TensorView, TensorView> lstm_trip(Call& call, const Cell& cell, const TensorView& from_input) {
  Builder& builder = call.builder;
  const int64_t width = cell.h.shape[1];
  const TensorView gates = emit_product(call, cell.h, cell.state_weight.transpose(0, 1), cell.state_bias, from_input);
  const auto gate = [&](const char* op, int64_t index) {
    return apply(builder, op, {gates.narrow(1, index * width, width)});
  };
  const TensorView kept = apply(builder, "mul", {gate("sigmoid", 1), cell.c});
  const TensorView c = apply(builder, "add", {kept, apply(builder, "mul", {gate("sigmoid", 0), gate("tanh", 2)})});
  return {apply(builder, "mul", {gate("sigmoid", 3), apply(builder, "tanh", {c})}), c};
}

TensorView gru_trip(Call& call, const Cell& cell, const TensorView& from_input) {
  Builder& builder = call.builder;
  const int64_t width = cell.h.shape[1];
  const TensorView from_state = emit_product(call, cell.h, cell.state_weight.transpose(0, 1), cell.state_bias);
  const auto part = [&](const TensorView& gates, int64_t index) { return gates.narrow(1, index * width, width); };
  const auto gate = [&](int64_t index) {
    return apply(builder, "sigmoid", {apply(builder, "add", {part(from_input, index), part(from_state, index)})});
  };
  const TensorView reset = apply(builder, "mul", {gate(0), part(from_state, 2)});
  const TensorView fresh = apply(builder, "tanh", {apply(builder, "add", {part(from_input, 2), reset})});
  return apply(builder, "add", {fresh, apply(builder, "mul", {gate(1), apply(builder, "sub", {cell.h, fresh})})});
}

/// Runs a cell over `input`, [time, batch, features], and writes each `h` to `output`.
void scan(Call& call, const Cell& cell, const TensorView& input, const TensorView& output, bool backward) {
  const int64_t trips = input.shape[0];
  const auto each = [&](const TensorView& sequence) {
    TensorView view = sequence.select(0, backward ? trips - 1 : 0);
    view.step = backward ? -sequence.strides[0] : sequence.strides[0];
    return view;
  };
  const TensorView from_input = emit_product(call, input, cell.input_weight.transpose(0, 1), cell.input_bias);
  call.builder.begin_loop(trips);
  const auto [h, c] = cell.c.present() ? lstm_trip(call, cell, each(from_input))
                                       : std::pair(gru_trip(call, cell, each(from_input)), TensorView());
  if (c.present()) {
    call.builder.overwrite(c, cell.c);
  }
  call.builder.overwrite(h, cell.h);
  call.builder.copy(h, each(output));
  call.builder.end_loop();
}

void recurrent(Call& call, bool is_lstm) {
  Builder& builder = call.builder;
  require(call.has("batch_first"), "the input is a packed sequence");
  require(!builder.in_loop(), "it is inside a loop");
  require(!call["train"].toBool() || call["dropout"].toDouble() == 0, "it has dropout, and is in training mode");
  const bool batch_first = call["batch_first"].toBool();
  const bool has_biases = call["has_biases"].toBool();
  const int64_t layers = call["num_layers"].toInt();
  const int64_t directions = call["bidirectional"].toBool() ? 2 : 1;
  const int64_t gates = is_lstm ? 4 : 3;
  constexpr int64_t kMaxLayers = 32;

  TensorView sequence = call.floats(call[0]);
  require(sequence.rank() == 3 && layers > 0, kInvalid);
  require(layers <= kMaxLayers, "it has more than 32 layers");
  sequence = batch_first ? sequence.transpose(0, 1) : sequence;
  c10::SmallVector<TensorView, 2> states;
  for (const c10::IValue& initial : is_lstm ? call["hx"].toListRef() : c10::ArrayRef(call["hx"])) {
    const TensorView view = call.floats(initial);
    states.push_back(builder.copied(view, contiguous_spec(c10::kFloat, view.shape)));
    require(view.shape == Shape{layers * directions, sequence.shape[1], states[0].shape[2]},
            "it has a proj_size, or a state of the wrong shape");
  }
  require(states.size() == (is_lstm ? 2 : 1), kInvalid);
  const int64_t width = states[0].shape[2];

  const c10::ArrayRef<c10::IValue> parameters = call["params"].toListRef();
  const int64_t per_cell = has_biases ? 4 : 2;
  require(std::ssize(parameters) == layers * directions * per_cell,
          "it has a proj_size, or the wrong number of weights");
  constexpr const char* kWeightShape = "a weight's shape does not fit the input and the state";
  std::vector<Cell> cells;
  for (int64_t i = 0; i < layers * directions; ++i) {
    const auto bias = [&](int64_t which) {
      return has_biases ? call.per_channel(parameters[i * per_cell + which], gates * width) : TensorView();
    };
    cells.push_back({call.weight(parameters[i * per_cell]), call.weight(parameters[i * per_cell + 1]), bias(2), bias(3),
                     states[0].select(0, i), is_lstm ? states[1].select(0, i) : TensorView()});
    require(
        cells[i].input_weight.shape == Shape{gates * width, i < directions ? sequence.shape[2] : directions * width},
        kWeightShape);
    require(cells[i].state_weight.shape == Shape{gates * width, width}, kWeightShape);
  }

  for (int64_t layer = 0; layer < layers; ++layer) {
    const TensorView output = builder.trace.allocate(
        contiguous_spec(c10::kFloat, {sequence.shape[0], sequence.shape[1], directions * width}));
    for (int64_t direction = 0; direction < directions; ++direction) {
      scan(call, cells[layer * directions + direction], sequence, output.narrow(2, direction * width, width),
           direction == 1);
    }
    sequence = output;
  }
  call.give(builder.publish(batch_first ? sequence.transpose(0, 1) : sequence));
  for (const TensorView& state : states) {
    call.give_contiguous(state);
  }
}

/// `nn.LSTMCell` and `nn.GRUCell`.
void one_trip(Call& call, bool is_lstm) {
  const c10::ArrayRef<c10::IValue> states = is_lstm ? call["hx"].toListRef() : c10::ArrayRef(call["hx"]);
  require(states.size() == (is_lstm ? 2 : 1), kInvalid);
  const TensorView input = call.floats(call[0]), h = call.floats(states[0]);
  require(input.rank() == 2 && h.rank() == 2 && input.shape[0] == h.shape[0], kInvalid);
  const int64_t columns = (is_lstm ? 4 : 3) * h.shape[1];
  const Cell cell{call.weight(call["w_ih"]),
                  call.weight(call["w_hh"]),
                  call.per_channel(call["b_ih"], columns),
                  call.per_channel(call["b_hh"], columns),
                  h,
                  is_lstm ? call.floats(states[1]) : TensorView()};
  require(cell.input_weight.shape == Shape{columns, input.shape[1]} &&
              cell.state_weight.shape == Shape{columns, h.shape[1]} && (!is_lstm || cell.c.shape == h.shape),
          kInvalid);
  require(std::ranges::all_of(states, [](const c10::IValue& state) { return state.toTensor().is_contiguous(); }),
          "a state is not contiguous");

  const TensorView from_input = emit_product(call, input, cell.input_weight.transpose(0, 1), cell.input_bias);
  if (!is_lstm) {
    return call.give_contiguous(gru_trip(call, cell, from_input));
  }
  const auto [new_h, new_c] = lstm_trip(call, cell, from_input);
  call.give_contiguous(new_h);
  call.give_contiguous(new_c);
}

std::optional<kernels::PanelLayout> panels(const c10::FunctionSchema& schema, const Stack& /*arguments*/, size_t input,
                                           const at::Tensor& constant) {
  const std::string& name = schema.arguments()[input].name();
  if ((name != "params" && !name.starts_with("w_")) || constant.dim() != 2) {
    return std::nullopt;
  }
  return panels_of_matrix(TensorView{spec_of(constant)}.transpose(0, 1));
}

}  // namespace

void add_recurrent_rules(Registry& registry) {
  registry.add({"lstm"}, packing([](Call& call) { recurrent(call, /*is_lstm=*/true); }, panels));
  registry.add({"gru"}, packing([](Call& call) { recurrent(call, /*is_lstm=*/false); }, panels));
  registry.add({"lstm_cell"}, packing([](Call& call) { one_trip(call, /*is_lstm=*/true); }, panels));
  registry.add({"gru_cell"}, packing([](Call& call) { one_trip(call, /*is_lstm=*/false); }, panels));
}

}  // namespace stillrun::ops
