using hearth::AttentionMask;
const auto mask = AttentionMask::causal() &
                  (AttentionMask::window(255, 0) | AttentionMask::global_tokens({0}));
hearth::nn::SparseAttention attention(/*embed_dim=*/512, /*heads=*/8, /*dropout=*/0.1);
torch::Tensor y = attention(x, mask);  // x is [batch, length, 512]
std::cout << mask.picture(4096, 4096);
