hearth::nn::TransformerBlock block(
    hearth::nn::TransformerBlockOptions(/*embed_dim=*/512, /*heads=*/8, /*hidden_dim=*/1376)
        .rotary(true));
x = block(x, hearth::AttentionMask::causal());
