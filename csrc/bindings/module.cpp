// The Python binding. It takes plain buffers, and whimbrel/ops/cpu keeps them alive while they are in use.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "formats/integer_pages.h"
#include "matmul/job.h"
#include "runtime/program.h"

namespace nb = nanobind;

namespace whimbrel {
namespace {

using Array = nb::ndarray<nb::ro, nb::ndim<2>, nb::device::cpu>;
template <class T> using Flat = nb::ndarray<T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Ids = std::optional<Flat<const int32_t>>;
using DrawTuple =
    std::tuple<double, int64_t, float, float, double, float, Ids, Ids, std::optional<Flat<const float>>, Ids>;

Tensor view_of(const Array& array) {
  const bool is_integer = array.dtype() == nb::dtype<int32_t>();
  require(is_integer || array.dtype() == nb::dtype<float>(), "a tensor must be float32 or int32");
  require(array.shape(0) <= INT32_MAX && array.shape(1) <= INT32_MAX, "a tensor has too many rows or columns");
  require(array.shape(1) <= 1 || array.shape(0) == 0 || array.stride(1) == 1, "a tensor's rows must be contiguous");
  return {nullptr,   const_cast<void*>(array.data()), int64_t(array.shape(0)), int64_t(array.shape(1)), array.stride(0),
          is_integer};
}

nb::ndarray<nb::numpy> array_of(Tensor tensor) {
  tensor = tensor.owned();  // the caller may drop an input that this is a view of
  const nb::capsule owner(new Tensor(tensor), [](void* kept) noexcept { delete static_cast<Tensor*>(kept); });
  return {tensor.data,
          {size_t(tensor.rows), size_t(tensor.width)},
          owner,
          {tensor.stride, 1},
          tensor.is_integer ? nb::dtype<int32_t>() : nb::dtype<float>()};
}

template <class T> std::span<T> span_of(const std::optional<Flat<T>>& array) {
  return array ? std::span<T>(array->data(), array->size()) : std::span<T>();
}

template <class F> auto without_gil(ThreadPool& pool, F f) {
  const nb::gil_scoped_release released;
  const std::lock_guard lock(pool.in_use);
  return f();
}

template <class T, class Byte> void attach(T& target, Flat<Byte> bytes) {
  require(int64_t(bytes.size()) == target.num_bytes(), "the memory's size does not fit its layout");
  target.data = bytes.data();
}

template <class... Args> void def_op(nb::class_<Program>& programs, const char* name,
                                     Tensor (*op)(ThreadPool&, Args...)) {
  programs.def(name, [=](Program& program, int out, Program::Kept<Args>... args) { program.append(op, out, args...); });
}

Tensor call_host(ThreadPool&, const Tensor& x, nb::handle function) {
  const nb::gil_scoped_acquire held;
  const nb::object result = function(array_of(x));
  return view_of(nb::cast<Array>(result)).owned();
}

void check_weight_shape(int32_t num_outputs, int32_t num_inputs) {
  require(num_outputs > 0 && num_inputs > 0, "a weight has inputs and outputs");
  require_size(8. * (num_outputs + 64.) * (num_inputs + 256.));
}

void define_layouts(nb::module_& module) {
  nb::enum_<Precision>(module, "Precision")
      .value("float32", Precision::float32)
      .value("float16", Precision::float16)
      .value("bfloat16", Precision::bfloat16)
      .value("int8", Precision::int8)
      .value("int4", Precision::int4)
      .value("grouped", Precision::grouped)
      .value("int16", Precision::int16);
  nb::enum_<ScaleType>(module, "ScaleType")
      .value("none", ScaleType::none)
      .value("float32", ScaleType::float32)
      .value("float16", ScaleType::float16)
      .value("bfloat16", ScaleType::bfloat16)
      .value("float8", ScaleType::float8)
      .value("int8", ScaleType::int8)
      .value("nibbles", ScaleType::nibbles);
  nb::class_<Encoding>(module, "Encoding")
      .def(nb::init<std::vector<Encoding::Plane>, int, ScaleType, ScaleType, bool, int, std::vector<int8_t>, bool,
                    bool>());
  nb::enum_<Activation>(module, "Activation")
      .value("none", Activation::none)
      .value("silu", Activation::silu)
      .value("gelu", Activation::gelu)
      .value("gelu_tanh", Activation::gelu_tanh)
      .value("quick_gelu", Activation::quick_gelu)
      .value("relu", Activation::relu)
      .value("relu2", Activation::relu2)
      .value("sigmoid", Activation::sigmoid)
      .value("tanh", Activation::tanh);
  nb::class_<Table>(module, "Table")
      .def("__init__",
           [](Table* self, Precision precision, int32_t rows, int32_t width) {
             require(is_float(precision) && rows > 0 && width > 0, "a table holds at least one float");
             require_size(4. * rows * width);
             new (self) Table{precision, rows, width};
           })
      .def_prop_ro("num_bytes", &Table::num_bytes)
      .def("attach", attach<Table, const uint8_t>, nb::keep_alive<1, 2>());
  nb::class_<Weight>(module, "Weight")
      .def("__init__",
           [](Weight* self, Precision precision, int32_t num_outputs, int32_t num_inputs, bool is_gated) {
             require(precision != Precision::grouped, "a grouped weight needs its encoding");
             require(precision != Precision::int16, "int16 is for KV pages");
             // The largest sum, 127 * 127 for each input, must fit in 32 bits.
             require(is_float(precision) || num_inputs <= 1 << 17, "a quantized layer has at most 131,072 inputs");
             check_weight_shape(num_outputs, num_inputs);
             new (self) Weight{precision, num_outputs, num_inputs, is_gated};
           })
      .def("__init__",
           [](Weight* self, const Encoding& encoding, int32_t num_outputs, int32_t num_inputs, bool is_gated) {
             check_weight_shape(num_outputs, num_inputs);
             new (self) Weight{Precision::grouped, num_outputs, num_inputs, is_gated, encoding};
           })
      .def_ro("num_outputs", &Weight::num_outputs)
      .def_prop_ro("padded_inputs", &Weight::padded_inputs)
      .def_prop_ro("num_bytes", &Weight::num_bytes)
      .def("attach", attach<Weight, const uint8_t>, nb::keep_alive<1, 2>());
  nb::class_<Pages>(module, "Pages")
      .def("__init__",
           [](Pages* self, Precision precision, int32_t num_blocks, int32_t block_size, int32_t num_heads,
              int32_t head_dim, int32_t latent_dim) {
             require(num_blocks > 0 && block_size > 0 && block_size % kLanes == 0 && num_heads > 0 && head_dim > 0,
                     "KV pages have a wrong shape");
             require(0 <= latent_dim && latent_dim <= head_dim, "latent values are a part of the keys");
             const bool is_integer = precision == Precision::int16 || precision == Precision::int8;
             require(precision == Precision::float32 || precision == Precision::bfloat16 ||
                         (is_integer && !latent_dim && head_dim <= kMaxIntegerHeadDim),
                     "KV pages are float32, bfloat16, or integers for heads of up to 1,024 that are not latent");
             require_size(8. * num_blocks * block_size * num_heads * (head_dim + 16.));
             new (self) Pages{precision, num_blocks, block_size, num_heads, head_dim, latent_dim};
           })
      .def_prop_ro("num_bytes", &Pages::num_bytes)
      .def("attach", attach<Pages, uint8_t>, nb::keep_alive<1, 2>());
  nb::class_<States>(module, "States")
      .def("__init__",
           [](States* self, int32_t num_slots, int32_t num_floats) {
             require(num_slots > 0 && num_floats > 0, "states have a wrong shape");
             require_size(4. * num_slots * num_floats);
             new (self) States{num_slots, num_floats};
           })
      .def_prop_ro("num_bytes", &States::num_bytes)
      .def("attach", attach<States, uint8_t>, nb::keep_alive<1, 2>());
}

void define_program(nb::module_& module) {
  nb::class_<Program> programs(module, "Program");
  programs.def(nb::init<int>())
      .def(
          "bind", [](Program& program, int number, const Array& constant) { program[number] = view_of(constant); },
          nb::keep_alive<1, 3>())
      .def("release", &Program::release)
      .def("run", [](Program& program, ThreadPool& pool, const std::vector<Array>& inputs, int out) {
        std::vector<Tensor> views;
        for (const Array& input : inputs) views.push_back(view_of(input));
        return array_of(without_gil(pool, [&] { return program.run(pool, views, out); }));
      });
#define OP(name) def_op(programs, #name, name)
  OP(linear), OP(linear_by_head), OP(rescore);
  OP(top_ids), OP(softmax_shares), OP(sigmoid_ids), OP(sigmoid_shares), OP(experts);
  OP(embed), OP(embed_grouped), OP(take_rows), OP(put_rows), OP(columns), OP(join), OP(reshape);
  OP(add), OP(multiply), OP(activate), OP(clamp), OP(norm), OP(rotation), OP(rotate);
  OP(write_kv), OP(paged_attention), OP(attention), OP(call_host);
  OP(convolve), OP(scan);
}

void define_thread_pool(nb::module_& module) {
  nb::class_<ThreadPool>(module, "ThreadPool")
      .def(nb::init<int>())
      .def("keep_on", &ThreadPool::keep_on)
      .def("counts", &ThreadPool::counts)
      .def("sample",
           [](ThreadPool& pool, const Array& logits, const std::vector<int32_t>& rows,
              const std::vector<DrawTuple>& tuples) {
             std::vector<SamplingRow> draws;
             for (const auto& [temperature, top_k, top_p, min_p, uniform, penalty, repeated, bias_ids, biases, mask] :
                  tuples) {
               draws.push_back({temperature, top_k, top_p, min_p, uniform, penalty, span_of(repeated),
                                span_of(bias_ids), span_of(biases), span_of(mask)});
             }
             return without_gil(pool, [&] { return sample(pool, view_of(logits), rows, draws); });
           })
      .def("score",
           [](ThreadPool& pool, const Array& logits, const std::vector<int32_t>& rows,
              nb::ndarray<int32_t, nb::ndim<2>> ids, float floor) {
             const Tensor chosen = view_of(Array(ids));
             return array_of(without_gil(pool, [&] { return score(pool, view_of(logits), rows, chosen, floor); }));
           })
      .def("survey_columns",
           [](ThreadPool& pool, const Table& rows, Flat<float> sums, Flat<float> largest) {
             require(rows.data && int64_t(sums.size()) == rows.width && largest.size() == sums.size(),
                     "the totals do not fit the rows");
             without_gil(pool, [&] { survey_columns(rows, sums.data(), largest.data()); });
           })
      .def("quantize_rows",
           [](ThreadPool& pool, const Table& rows, const Weight& into, Flat<const float> factors, Flat<uint8_t> codes,
              Flat<float> scales) {
             require(rows.data && into.is_rotated() && rows.width == into.num_inputs &&
                         int64_t(factors.size()) == into.padded_inputs() &&
                         int64_t(codes.size()) == rows.rows * into.strip_bytes() / kLanes &&
                         int64_t(scales.size()) == rows.rows,
                     "the buffers do not fit the rows");
             without_gil(pool, [&] { quantize_rows(pool, rows, into, factors.data(), codes.data(), scales.data()); });
           })
      .def("measure_bytes_per_second",
           [](ThreadPool& pool, Flat<const uint8_t> data) {
             return without_gil(pool, [&] { return measure_bytes_per_second(pool, data.data(), data.size()); });
           })
      .def("measure_ops_per_second", [](ThreadPool& pool, Precision precision) {
        return without_gil(pool, [&] { return measure_ops_per_second(pool, precision); });
      });
}

}  // namespace
}  // namespace whimbrel

#define DEFINE_MODULE(name) NB_MODULE(name, module)
DEFINE_MODULE(WHIMBREL_MODULE) {
  whimbrel::prepare_products();
  nb::set_leak_warnings(false);  // an engine that lives until exit is no leak
  module.attr("num_spare_rows") = whimbrel::reg::kSpareRows;
  module.attr("has_fast_halves") = whimbrel::reg::kHasFastHalves;
  whimbrel::define_layouts(module);
  whimbrel::define_thread_pool(module);
  whimbrel::define_program(module);
}
