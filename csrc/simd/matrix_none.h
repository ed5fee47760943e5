// No instruction multiplies whole matrices. This also says what one that does must provide.
#pragma once

namespace whimbrel::reg {

// Or a type that multiplies bytes, for as many rows at once as repay it. Integer sums are exact, so the bits are those
// of the dot product. It has:
//   kRows, kMinRows  the rows of one pass, and the fewest that it is worth using for
//   kDepth           which must divide the number of inputs
//   kArranges        whether `arrange` must first lay each two steps of a strip out in its own way
//   prepare()        once a process; throws if the unit may not be used
//   Session          held by a thread while it multiplies
//   multiply(...)    the sums of up to kRows rows and a tile. It may read all kRows rows of inputs.
using MatrixUnit = void;

}  // namespace whimbrel::reg
