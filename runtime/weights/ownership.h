#pragma once

#include "runtime/program/deep_copy.h"
#include "runtime/program/program.h"
#include "runtime/weights/store.h"

namespace stillrun {

/// With copies of the root and of the constants in the graphs.
Program copy_program(const Program& source, DeepCopy& copy_attributes, DeepCopy& copy_literal);

/// The program with a copy of its state, and with its other tensors in `store`. Once that has settled, no edit to
/// `source` reaches the result.
Program take_ownership(const Program& source, WeightStore& store);

/// Makes a weight of each storage that `root` reaches, so that a model takes it with no copy. Nothing else may hold
/// one.
std::vector<std::shared_ptr<Weight>> adopt_storages(const ObjectPtr& root);

}  // namespace stillrun
