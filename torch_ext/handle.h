#pragma once

#include <ATen/core/custom_class.h>

#include "runtime/engine/engine.h"

namespace stillrun {

/// A model as TorchScript sees it: `torch.classes.stillrun.Model`.
struct Handle : torch::CustomClassHolder {
  explicit Handle(std::shared_ptr<const Engine> engine) : engine(std::move(engine)) {}

  std::shared_ptr<const Engine> engine;
};

}  // namespace stillrun
