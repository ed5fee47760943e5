// A module that every CPU runs, to learn which build of the core may be imported.
#include "bindings/cpu_features.h"

#include <nanobind/nanobind.h>

NB_MODULE(_cpu_features, module) { module.attr("names") = cpu_features().c_str(); }
