// Prints the logits that llama.cpp gives after some tokens, with float32 KV: FILE.gguf ID...

#include <cstdio>
#include <cstdlib>
#include <vector>

#include "llama.h"

int main(int count, char** arguments) {
  llama_backend_init();
  llama_model* model = llama_model_load_from_file(arguments[1], llama_model_default_params());
  if (!model) return 1;
  llama_context_params options = llama_context_default_params();
  options.n_ctx = 256;
  options.n_threads = options.n_threads_batch = 1;
  options.type_k = options.type_v = GGML_TYPE_F32;
  options.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
  llama_context* context = llama_init_from_model(model, options);

  std::vector<llama_token> tokens;
  for (int at = 2; at < count; ++at) tokens.push_back(std::atoi(arguments[at]));
  if (!context || llama_decode(context, llama_batch_get_one(tokens.data(), tokens.size()))) return 1;
  const float* logits = llama_get_logits_ith(context, -1);
  const int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));
  for (int id = 0; id < vocabulary; ++id) std::printf("%.9g\n", logits[id]);
}
