//! Conversions between Python objects and the `muon-adamw` core. `_core.pyi` describes the module.

mod checkpoint;
mod cpu;
mod dlpack;
mod errors;
mod layouts;
mod masters;
mod memory;
mod options;
mod routing;
mod schema;
mod sharding;
mod step;
mod tensors;
mod threads;
mod values;

use muon_adamw::state;
use pyo3::prelude::*;

#[pymodule]
fn _core(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.py().import("torch")?;
    threads::find_openmp();
    memory::ensure_reserve()?;

    module.add_class::<options::PyOptions>()?;
    module.add_class::<options::PyGeometry>()?;
    module.add_class::<schema::StateEntry>()?;
    module.add_class::<tensors::Tensors>()?;
    module.add_class::<step::Jobs>()?;
    module.add_class::<cpu::PyCpu>()?;
    module.add_class::<step::Prepared>()?;
    module.add_class::<masters::Masters>()?;
    module.add_class::<sharding::PySharding>()?;
    module.add_class::<sharding::PyPlan>()?;
    module.add_class::<sharding::PyTask>()?;
    module.add_class::<sharding::PyBlock>()?;
    module.add_function(wrap_pyfunction!(sharding::task_options, module)?)?;
    module.add_function(wrap_pyfunction!(sharding::update_dtype, module)?)?;
    module.add_function(wrap_pyfunction!(cpu::amax, module)?)?;
    module.add_function(wrap_pyfunction!(checkpoint::check_checkpoint, module)?)?;
    module.add_function(wrap_pyfunction!(layouts::find_irregular, module)?)?;
    module.add_function(wrap_pyfunction!(layouts::sort_active, module)?)?;
    module.add_function(wrap_pyfunction!(layouts::is_dense, module)?)?;
    module.add_function(wrap_pyfunction!(layouts::may_overlap_itself, module)?)?;
    module.add_function(wrap_pyfunction!(layouts::find_overlap, module)?)?;
    routing::register(module)?;

    module.add("FORMAT_KEY", muon_adamw::checkpoint::FORMAT_KEY)?;
    module.add("FORMAT_VERSION", muon_adamw::checkpoint::FORMAT_VERSION)?;
    module.add("MOMENTUM", state::MOMENTUM)?;
    module.add("ROW_MOMENT", state::ROW_MOMENT)?;
    module.add("GRAFT", state::GRAFT)?;
    module.add("GRADIENT_MEAN_SQUARE", state::GRADIENT_MEAN_SQUARE)?;
    module.add("MASTER", state::MASTER)?;
    module.add("STATE_NAMES", state::names().collect::<Vec<_>>())?;
    module.add("COUNTERS", state::COUNTERS)?;
    module.add("MOST_SKIPS_IN_A_ROW", state::MOST_SKIPS_IN_A_ROW)?;
    module.add("NORMUON_EPS", muon_adamw::cpu::NORMUON_EPS)?;
    module.add("GRAFT_FACTOR", muon_adamw::cpu::GRAFT_FACTOR)?;
    module.add("__version__", env!("CARGO_PKG_VERSION"))
}
