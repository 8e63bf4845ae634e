#include "ops/trace/trace.h"

#include <gtest/gtest.h>

#include "ops/lowering/builder.h"
#include "ops/lowering/formula.h"
#include "ops/steps/loop.h"
#include "ops/steps/product.h"
#include "ops/tensor/layout.h"

namespace stillrun::ops {
namespace {

/// `relu(x @ x)`, and then a copy of its transpose.
Trace example() {
  Builder builder;
  const TensorSpec square = contiguous_spec(c10::kFloat, {3, 3});
  const TensorView x = builder.read(builder.argument(square, at::Tensor()));
  const TensorView product = builder.trace.allocate(square);
  builder.emit(Product(/*blas=*/false, {}), {x, x, TensorView(), TensorView(), TensorView()}, product);
  const TensorView result = builder.copied(apply(builder, "relu", {product}).transpose(0, 1), square);
  builder.trace.buffer(result).kind = Buffer::Kind::Result;
  return std::move(builder.trace);
}

TEST(Trace, PrintsItsBuffersAndSteps) {
  EXPECT_EQ(c10::str(example()),
            "%0: argument, 36 bytes\n%1: temporary, 36 bytes\n%2: temporary, 36 bytes\n%3: result, 36 bytes\n"
            "0: product alpha=1 beta=1 %0:float32[3, 3] %0:float32[3, 3] - - - -> %1:float32[3, 3]\n"
            "1: pointwise v0=in0 v1=relu(v0) out=v1 %1:float32[3, 3] -> %2:float32[3, 3]\n"
            "2: copy %2:float32[3, 3]/[1, 3] -> %3:float32[3, 3]\n");
}

TEST(Trace, TheVerifierNamesEachFault) {
  const std::pair<const char*, void (*)(Trace&)> faults[] = {
      {"read before", [](Trace& trace) { std::swap(trace.steps[0], trace.steps[1]); }},
      {"no step writes a result", [](Trace& trace) { trace.steps.pop_back(); }},
      {"outside its buffer", [](Trace& trace) { trace.steps[1].inputs[0].offset = 1; }},
      {"outside any loop", [](Trace& trace) { trace.steps[1].inputs[0].step = 1; }},
      {"has no end", [](Trace& trace) { trace.steps.emplace_back(LoopBegin(2)); }},
      {"operands do not fit",
       [](Trace& trace) {
         trace.steps[2].inputs[0].shape = {3, 2};
       }},
      {"cannot take the strides",
       [](Trace& trace) {
         trace.steps[0].inputs[kLeft].strides = {1, 3};
       }},
      {"a constant is written", [](Trace& trace) { trace.buffers[1].kind = Buffer::Kind::Weight; }},
      {"written unannounced", [](Trace& trace) { trace.steps[1].outputs[0].buffer = 0; }},
      {"still needs",
       [](Trace& trace) { trace.steps[2].inputs[0] = trace.steps[2].outputs[0] = trace.steps[1].outputs[0]; }},
  };
  EXPECT_NO_THROW(verify(example(), "tracing"));
  for (const auto& [fault, spoil] : faults) {
    Trace trace = example();
    spoil(trace);
    try {
      verify(trace, "a pass");
      ADD_FAILURE() << "it missed: " << fault;
    } catch (const c10::Error& error) {
      EXPECT_NE(error.msg().find(fault), std::string::npos) << error.msg();
    }
  }
}

TEST(Builder, AnAttemptThatDeclinesLeavesNoTrace) {
  Builder builder;
  const TensorSpec row = contiguous_spec(c10::kFloat, {4});
  const at::Tensor argument = builder.argument(row, at::Tensor());
  const at::Tensor sum = builder.publish(apply(builder, "neg", {builder.read(argument)}));
  const std::string before = c10::str(builder.trace);
  const TensorView place = builder.read(sum);

  const auto reason = builder.attempt([&] {
    builder.assign(sum, apply(builder, "abs", {place}));
    builder.assign(argument, apply(builder, "abs", {place}));
    builder.begin_loop(2);
    require(false, "a reason");
  });
  EXPECT_EQ(reason, "a reason");
  EXPECT_EQ(c10::str(builder.trace), before);
  EXPECT_EQ(builder.read(sum), place);
  EXPECT_FALSE(builder.in_loop());
  EXPECT_THROW(builder.attempt([] { throw std::bad_alloc(); }), std::bad_alloc);
}

}  // namespace
}  // namespace stillrun::ops
