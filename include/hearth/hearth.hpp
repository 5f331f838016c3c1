// All of hearth::hearth. The file readers are in <hearth/data/>, with the target hearth::data.
#pragma once

#include <hearth/device/config.hpp>
#include <hearth/device/hardware.hpp>
#include <hearth/device/log.hpp>
#include <hearth/device/report.hpp>
#include <hearth/device/settings.hpp>
#include <hearth/nn/fused_ffn.hpp>
#include <hearth/nn/gat_conv.hpp>
#include <hearth/nn/pointwise_conv.hpp>
#include <hearth/nn/sparse_attention.hpp>
#include <hearth/nn/transformer_block.hpp>
#include <hearth/ops/attention.hpp>
#include <hearth/ops/attention_mask.hpp>
#include <hearth/ops/ffn.hpp>
#include <hearth/ops/gat.hpp>
#include <hearth/ops/graph.hpp>
#include <hearth/ops/norm.hpp>
#include <hearth/ops/path.hpp>
#include <hearth/runtime/autocast.hpp>
#include <hearth/runtime/grad_scaler.hpp>
#include <hearth/runtime/hardware_manager.hpp>
#include <hearth/train/train_step.hpp>
