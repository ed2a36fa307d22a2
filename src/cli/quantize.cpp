// `tessera quantize`: writes a quantized copy of a model.
#include "cli/quantize.h"

#include "base/format.h"
#include "cli/console.h"
#include "cli/loading.h"

namespace tessera::cli {

void check_quantize_arguments(const QuantizeArguments& arguments) { check_recipe(arguments); }

int quantize(const std::string& model, const QuantizeArguments& arguments) {
  check_job(fetch_model(model, {.weights = false}), arguments.out, arguments);
  const std::filesystem::path folder = fetch_model(model, {});
  ProgressBar bar;
  quantize_checkpoint(folder, arguments.out, arguments,
                      [&bar](std::string_view /*what*/, int64_t done_bytes, int64_t total_bytes) {
                        bar.update("Quantizing", done_bytes, total_bytes);
                      });
  print_note(format_text("Wrote {}", arguments.out.string()));
  return exit_success;
}

}  // namespace tessera::cli
