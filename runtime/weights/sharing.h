#pragma once

// Lets the models of a process share their weights: copies of a model, and the graphs of one module.

#include "runtime/weights/weight.h"

namespace stillrun {

/// From now on, and for as long as some model holds it, the weight may stand for its own storage and for `source`.
void offer_weight(const std::shared_ptr<Weight>& weight, const c10::Storage& source = {});

/// The weight whose own storage this is, or null.
std::shared_ptr<Weight> find_weight_on(const c10::Storage& storage);

/// The weight whose own storage this is, or that was made of it and still has the same bytes. Null if there is none.
std::shared_ptr<Weight> find_offered_weight(const c10::Storage& storage);

}  // namespace stillrun
