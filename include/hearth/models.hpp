// All of hearth::models.
#pragma once

#include <hearth/models/causal_lm.hpp>
#include <hearth/models/causal_lm_config.hpp>
#include <hearth/models/generate.hpp>
#include <hearth/models/pretrained.hpp>
