// All of hearth::models.
#pragma once

#include <hearth/models/causal_lm.hpp>
#include <hearth/models/causal_lm_config.hpp>
#include <hearth/models/generate.hpp>
#include <hearth/models/packed_rows.hpp>
#include <hearth/models/pretrained.hpp>
#include <hearth/models/text_dataset.hpp>
#include <hearth/models/text_file.hpp>
#include <hearth/models/tokenizer.hpp>
