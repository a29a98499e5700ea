#include "tilewright/gather.h"

#include "core/checks.h"
#include "ops/gather/params.h"
#include "ops/launch.h"

namespace tilewright {

void gather_columns(const Tensor& out, const Tensor& x, const Tensor& columns) {
  using enum DType;
  Checks checks(GatherColumnsParams::kName);
  checks.input("x", x)
      .dtype(
          {kBFloat16, kFloat16, kFloat32, kFloat8E4M3, kFloat8E5M2, kInt32, kInt16, kInt8, kUInt8})
      .dense();
  checks.input("columns", columns).integer().shape({kAnySize});
  checks.output("out", out).dtype(x.dtype).shape_with_width(x, columns.size(0)).dense();
  checks.require(x.size(-1) < std::numeric_limits<int>::max(), "x", "have under 2^31 columns",
                 x.size(-1));
  const Device device = checks.finish();
  const GatherColumnsParams params{
      .out = Rows(out), .x = Rows(x), .x_width = x.size(-1), .columns = Integers(columns)};
  if (device.kind == DeviceKind::kCpu) checks.within("columns", params.columns, params.x_width);
  if (out.numel() > 0) launch(device, params);
}

}  // namespace tilewright
