//! Checks that a checkpoint fits an optimizer, before anything is loaded.

use std::collections::BTreeMap;

use crate::error::{quoted, tuple};
use crate::options::{CompactMaster, Dtype, Options, Setting, Settings, Value};
use crate::{Error, Result, state};

/// The group entry that holds [`FORMAT_VERSION`]. It also marks a checkpoint as ours.
pub const FORMAT_KEY: &str = "muon_adamw_format";
/// The version of the checkpoint format that this release writes.
pub const FORMAT_VERSION: usize = 4;

/// Options that give the state its meaning.
pub(crate) const STRUCTURE: [&str; 5] =
    ["algorithm", "muon_shape", "muon_split_sizes", "muon_interleaved", "muon_transposed"];
/// Options that can change the rounding of a step, but not its mathematics.
const EXECUTION: [&str; 5] =
    ["ns_backend", "ns_compile", "ns_batched", "ns_batch_size", "ns_batch_max_bytes"];
/// Options that belong to the machine, so a load never changes them.
const LOCAL: [&str; 2] = ["state_dtype", "capturable"];
const MOST_FAULTS_SHOWN: usize = 12;

/// A group of the live optimizer.
#[derive(Clone, Debug)]
pub struct LiveGroup {
    /// Its options.
    pub options: Options,
    /// Each parameter's name, if it has one, and shape.
    pub parameters: Vec<(Option<String>, Vec<usize>)>,
}

/// A group of the checkpoint.
#[derive(Clone, Debug)]
pub struct SavedGroup {
    /// Its options, step counters and format version.
    pub settings: Settings,
    /// Each parameter's name, if it has one, and state.
    pub parameters: Vec<(Option<String>, SavedState)>,
}

/// The shape of each dense tensor in a state. `None` stands for any other value.
pub type SavedState = BTreeMap<String, Option<Vec<usize>>>;

/// Checks a checkpoint and reports every fault at once. Returns, for each group, the options that
/// keep the live optimizer's values. Everything else is taken from the checkpoint.
pub fn check(
    live: &[LiveGroup],
    saved: &[SavedGroup],
    keep_execution_options: bool,
) -> Result<Vec<Vec<&'static str>>> {
    if let Some(fault) = whole_fault(live, saved) {
        return Err(Error::Checkpoint(vec![fault]));
    }
    let mut faults = Vec::new();
    let mut kept = Vec::new();
    for (index, (live, saved)) in live.iter().zip(saved).enumerate() {
        let keeps = |name: &&str| {
            !saved.settings.contains_key(*name) && !STRUCTURE.contains(name) && *name != "ns_method"
                || keep_execution_options && EXECUTION.contains(name)
                || LOCAL.contains(name)
                || live.options.keeps_small_updates() && *name == "master_weights"
        };
        let names: Vec<&str> = Options::NAMES.iter().copied().filter(keeps).collect();
        let found = group_faults(live, saved, &names);
        faults.extend(found.iter().map(|fault| format!("group {index}: {fault}")));
        kept.push(names);
    }
    if faults.len() > MOST_FAULTS_SHOWN {
        let hidden = faults.split_off(MOST_FAULTS_SHOWN).len();
        faults.push(format!("and {hidden} more"));
    }
    if faults.is_empty() { Ok(kept) } else { Err(Error::Checkpoint(faults)) }
}

fn whole_fault(live: &[LiveGroup], saved: &[SavedGroup]) -> Option<String> {
    let is_known = |version: &Value| matches!(usize::from_value(version), Some(1..=FORMAT_VERSION));
    let mut versions = saved.iter().map(|group| group.settings.get(FORMAT_KEY));
    let (there, here) = (saved.len(), live.len());
    Some(match versions.find(|version| !version.is_some_and(is_known)) {
        Some(Some(version)) => format!(
            "it has format {version}, and this release reads formats 1 to {FORMAT_VERSION}; \
             upgrade muon-adamw"
        ),
        Some(None) => "it was saved by another optimizer; load it into that optimizer, then call \
                       adopt_state(that_optimizer) on this one"
            .into(),
        None if there != here => format!(
            "it has {there} parameter groups and this optimizer has {here}; build the optimizer \
             with the groups that were saved"
        ),
        None => return None,
    })
}

/// The options after a load: the saved ones, except those that [`check`] says are `kept`.
pub(crate) fn merged_options(live: &Options, saved: &Settings, kept: &[&str]) -> Result<Options> {
    let mut merged = saved.clone();
    merged.extend(kept.iter().filter_map(|&name| Some((name.into(), live.get(name)?))));
    Options::from_settings(&merged)
}

fn group_faults(live: &LiveGroup, saved: &SavedGroup, kept: &[&str]) -> Vec<String> {
    let options = match merged_options(&live.options, &saved.settings, kept) {
        Ok(options) => options,
        Err(error) => return vec![error.to_string()],
    };
    let (ours, theirs) = (live.options.settings(), options.settings());

    let mut faults = Vec::new();
    let rebuild = "build the optimizer as it was when it was saved";
    let keep = "use the saved value, or build the optimizer with keep_execution_options=True";
    for (names, fix) in [(STRUCTURE, rebuild), (EXECUTION, keep)] {
        for name in names.into_iter().filter(|&name| theirs[name] != ours[name]) {
            let (there, here) = (&theirs[name], &ours[name]);
            faults.push(format!("{name} is {there} in the checkpoint and {here} here; {fix}"));
        }
    }
    for name in state::COUNTERS {
        let count = saved.settings.get(name).unwrap_or(&Value::None);
        if usize::from_value(count).is_none() {
            faults.push(format!("{name} is {count}, which is no count; the checkpoint is damaged"));
        }
    }
    let (there, here) = (saved.parameters.len(), live.parameters.len());
    if there != here {
        faults.push(format!("{there} parameters in the checkpoint and {here} here; {rebuild}"));
    }
    if !faults.is_empty() {
        return faults;
    }
    let pairs = live.parameters.iter().zip(&saved.parameters);
    for (index, ((name, shape), (saved_name, state))) in pairs.enumerate() {
        let label = name.as_deref().map_or(index.to_string(), quoted);
        let fault = match (name, saved_name) {
            (Some(ours), Some(theirs)) if ours != theirs => {
                Some(format!("the checkpoint has {} in its place", quoted(theirs)))
            }
            _ => state_fault(&options, shape, state),
        };
        faults.extend(fault.map(|fault| {
            format!("parameter {label}: {fault}; load the checkpoint that belongs to this model")
        }));
    }
    faults
}

fn state_fault(options: &Options, shape: &[usize], saved: &SavedState) -> Option<String> {
    if saved.is_empty() {
        return None;
    }
    // The saved parameter may have had any type and storage. Half precision has the most entries.
    let is_coded = state::MOMENTS.iter().any(|moment| saved.contains_key(moment.codes));
    let storages = [(Dtype::BFloat16, None), (Dtype::Int8, Some(CompactMaster::Remainder))];
    let mut entries = Vec::new();
    for (moments, compact_master) in storages {
        let options = Options { compact_master, ..options.clone() };
        let schema = match state::schema_in(&options, shape, Dtype::BFloat16, moments) {
            Ok(schema) => schema,
            Err(error) => return Some(error.to_string()),
        };
        // A load may read entries of the other storage too, so their shapes are checked as well.
        let is_own = is_coded == (moments == Dtype::Int8);
        entries.extend(schema.into_iter().map(|entry| (is_own && entry.essential, entry)));
    }
    entries.iter().find_map(|(essential, state::Entry { name, shape, .. })| {
        match saved.get(*name) {
            None => essential.then(|| format!("its saved state has no {name}")),
            Some(None) => Some(format!("the saved {name} is not a dense floating-point tensor")),
            Some(Some(found)) => (found[..] != shape[..]).then(|| {
                format!("the saved {name} has shape {}, not {}", tuple(found), tuple(shape))
            }),
        }
    })
}
