//! Conversions between Python objects and the `muon-adamw` core. `_core.pyi` describes the module.

mod checkpoint;
mod cpu;
mod dlpack;
mod errors;
mod instances;
mod layouts;
mod memory;
mod options;
mod routing;
mod schema;
mod sharding;
mod step;
mod tensors;
mod threads;
mod values;

#[pyo3::pymodule]
mod _core {
    use muon_adamw::state;
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        checkpoint::check_checkpoint,
        cpu::{PyCpu, amax},
        instances::select_instances,
        layouts::{find_irregular, find_overlap, is_dense, may_overlap_itself, sort_active},
        options::{PyGeometry, PyOptions},
        routing::{Decisions, Route, RoutingError, audit, route},
        schema::{StateEntry, first_graft_row, rounding_seed},
        sharding::{PyBlock, PyPlan, PySharding, PyTask, task_options, update_dtype},
        step::{Jobs, Prepared},
        tensors::Tensors,
    };

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        module.py().import("torch")?;
        crate::threads::find_openmp();
        crate::memory::ensure_reserve()?;

        module.add("FORMAT_KEY", muon_adamw::checkpoint::FORMAT_KEY)?;
        module.add("FORMAT_VERSION", muon_adamw::checkpoint::FORMAT_VERSION)?;
        module.add("MOMENTUM", state::MOMENTUM)?;
        module.add("ROW_MOMENT", state::ROW_MOMENT)?;
        module.add("GRAFT", state::GRAFT)?;
        module.add("GRADIENT_MEAN_SQUARE", state::GRADIENT_MEAN_SQUARE)?;
        module.add("MASTER", state::MASTER)?;
        module.add("REMAINDER", state::REMAINDER)?;
        module.add("ROUNDING_COUNTER", state::ROUNDING_COUNTER)?;
        module.add("CODES", &state::MOMENTS[0].codes[state::MOMENTUM.len()..])?;
        module.add("SCALES", &state::MOMENTS[0].scales[state::MOMENTUM.len()..])?;
        module.add("BLOCK", state::BLOCK)?;
        module.add("STATE_NAMES", state::names().collect::<Vec<_>>())?;
        module.add("COUNTERS", state::COUNTERS)?;
        module.add("MOST_SKIPS_IN_A_ROW", state::MOST_SKIPS_IN_A_ROW)?;
        module.add("NORMUON_EPS", muon_adamw::cpu::NORMUON_EPS)?;
        module.add("GRAFT_AVERAGING", muon_adamw::cpu::GRAFT_AVERAGING)?;
        module.add("GRAFT_GROWTH", muon_adamw::cpu::GRAFT_GROWTH)?;
        module.add("GRAFT_MIN_DAMPING", muon_adamw::cpu::GRAFT_MIN_DAMPING)?;
        module.add("GRAFT_SIGNAL", muon_adamw::cpu::GRAFT_SIGNAL)?;
        module.add("GRAFT_SLACK", muon_adamw::cpu::GRAFT_SLACK)?;
        module.add("__version__", env!("CARGO_PKG_VERSION"))
    }
}
