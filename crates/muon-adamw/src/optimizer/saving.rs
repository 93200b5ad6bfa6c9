//! Turns a ledger and its states into a checkpoint, and back.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::archive::{Archive, Stored, damaged, io_error};
use super::group::{Group, Parameter};
use super::ledger::{Ledger, Record};
use super::state::{Buffer, State, Values};
use crate::Result;
use crate::checkpoint::{self, FORMAT_KEY, FORMAT_VERSION, LiveGroup, SavedGroup, SavedParameter};
use crate::options::{Algorithm, Dtype, Options, Setting, Settings};
use crate::state::{COUNTERS, STEP};

/// One group in the header. The state of parameter `p` is in tensors named like `p/exp_avg`.
#[derive(Serialize, Deserialize)]
struct Header {
    settings: Settings,
    initial_lr: f64,
    parameters: Vec<String>,
}

impl Ledger {
    /// Writes a checkpoint, given the state of each parameter. `path` never holds a partial file.
    pub fn save(&self, states: &[State], path: &Path) -> Result<()> {
        self.archive(states)?.save(path)
    }

    /// The bytes that [`Ledger::save`] writes.
    pub fn to_bytes(&self, states: &[State]) -> Result<Vec<u8>> {
        self.archive(states)?.into_bytes()
    }

    fn archive<'a>(&self, states: &'a [State]) -> Result<Archive<'a>> {
        self.begin()?; // A rate out of range would make a file that cannot be loaded.
        let headers = self.groups.iter().zip(&self.records).map(|(group, record)| {
            let counts = [record.steps, record.nonfinite, self.skipped_steps, self.skips_in_a_row];
            let numbers = COUNTERS.into_iter().zip(counts).chain([(FORMAT_KEY, FORMAT_VERSION)]);
            let mut settings = group.options.settings();
            settings.extend(numbers.map(|(name, number)| (name.into(), number.to_value())));
            let parameters = group.parameters.iter().map(|each| each.name.clone()).collect();
            Header { settings, initial_lr: record.initial_lr, parameters }
        });
        let header = serde_json::to_string(&headers.collect::<Vec<_>>()).map_err(damaged)?;
        let mut tensors = BTreeMap::new();
        for (number, state) in states.iter().enumerate() {
            let (Parameter { name, .. }, options) = self.parameter(number);
            for (key, Buffer { shape, values }) in &state.tensors {
                tensors.insert(format!("{name}/{key}"), Stored::new(shape, values));
            }
            if options.algorithm == Algorithm::AdamW && !state.tensors.is_empty() {
                tensors.insert(format!("{name}/{STEP}"), Stored::scalar(state.step));
            }
        }
        Ok(Archive { header, tensors })
    }

    /// [`Ledger::loaded_from_bytes`] for a file.
    pub fn loaded(&self, path: &Path) -> Result<(Self, Vec<State>)> {
        let bytes = std::fs::read(path).map_err(|error| io_error("read", path, &error))?;
        self.loaded_from_bytes(&bytes)
    }

    /// Checks that a checkpoint fits, and returns the ledger and the states that it holds.
    pub fn loaded_from_bytes(&self, bytes: &[u8]) -> Result<(Self, Vec<State>)> {
        let archive = Archive::parse(bytes)?;
        let headers: Vec<Header> = serde_json::from_str(&archive.header).map_err(damaged)?;
        let mut stored: BTreeMap<&str, Entries<'_>> = BTreeMap::new();
        for (key, tensor) in &archive.tensors {
            let (parameter, entry) = key.rsplit_once('/').unwrap_or_default();
            stored.entry(parameter).or_default().insert(entry, tensor);
        }
        let live: Vec<_> = self.groups.iter().map(describe_live).collect();
        let saved: Vec<_> = headers.iter().map(|header| describe_saved(header, &stored)).collect();
        let kept = checkpoint::check(&live, &saved, self.config.keep_execution_options)?;

        let mut ledger = self.clone();
        ledger.just_loaded = true;
        for (index, Header { mut settings, initial_lr, .. }) in headers.into_iter().enumerate() {
            let (group, ours) = (&mut ledger.groups[index], live[index].options.settings());
            settings.extend(kept[index].iter().map(|&name| (name.into(), ours[name].clone())));
            group.options = Options::from_settings(&settings)?;
            let [steps, nonfinite, skipped, in_a_row] =
                COUNTERS.map(|name| usize::from_value(&settings[name]).unwrap_or(0));
            ledger.records[index] = Record { initial_lr, steps, nonfinite, movement: None };
            (ledger.skipped_steps, ledger.skips_in_a_row) = (skipped, in_a_row);
        }
        let states = ledger.parameters().enumerate().map(|(number, parameter)| {
            let Some(entries) = stored.get(&*parameter.name) else { return Ok(State::default()) };
            Ok(read_state(entries, &ledger.state_shapes(number)?, parameter.dtype))
        });
        let states = states.collect::<Result<_>>()?;
        Ok((ledger, states))
    }
}

/// One parameter's tensors in the file.
type Entries<'a> = BTreeMap<&'a str, &'a Stored<'a>>;

fn describe_live(group: &Group) -> LiveGroup {
    let parameter = |each: &Parameter| (Some(each.name.clone()), each.shape.clone());
    let parameters = group.parameters.iter().map(parameter).collect();
    LiveGroup { options: group.options.clone(), parameters }
}

fn describe_saved(header: &Header, stored: &BTreeMap<&str, Entries<'_>>) -> SavedGroup {
    let parameter = |name: &String| {
        let entries = stored.get(&**name).into_iter().flatten();
        let shapes = entries.map(|(&key, at)| (key.into(), at.is_real().then(|| at.shape.clone())));
        SavedParameter { name: Some(name.clone()), state: shapes.collect() }
    };
    let parameters = header.parameters.iter().map(parameter).collect();
    SavedGroup { settings: header.settings.clone(), parameters }
}

/// Copies checked state, in the type that a parameter of type `dtype` needs.
fn read_state(entries: &Entries<'_>, shapes: &[(&'static str, Vec<usize>)], dtype: Dtype) -> State {
    let tensors = shapes.iter().filter_map(|(name, shape)| {
        let values = match (entries.get(name)?, dtype) {
            (stored, Dtype::Float64) => Values::F64(stored.read(|value| value)),
            (stored, _) => Values::F32(stored.read(|value| value as f32)),
        };
        Some((*name, Buffer { shape: shape.clone(), values }))
    });
    let step = entries.get(STEP).and_then(|stored| stored.read(|value| value).pop());
    State { step: step.unwrap_or(0.0), tensors: tensors.collect() }
}
