hearth::save_weights(*model, "model.safetensors");
hearth::load_weights(*model, "model.safetensors");
hearth::load_weights(*model, "run/checkpoint.safetensors", {.prefix = "model."});
