//! Turns an optimizer into a checkpoint, and back.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::path::Path;

use safetensors::tensor::TensorView;
use serde::{Deserialize, Serialize};

use super::archive::{self, Archive, cannot_encode, damaged};
use super::backend::StepBackend;
use super::conversion::convert;
use super::counters::{Counters, GroupCounters};
use super::{Group, MuonAdamW, Parameter, State};
use crate::checkpoint::{self, FORMAT_KEY, FORMAT_VERSION, LiveGroup, SavedGroup};
use crate::options::{Setting, Settings};
use crate::state::COUNTERS;
use crate::{Error, Result, memory};

/// One group in the header. The state of parameter `p` is in tensors named like `p/exp_avg`.
#[derive(Serialize, Deserialize)]
struct Header {
    settings: Settings,
    initial_lr: f64,
    parameters: Vec<String>,
}

/// The file's tensors, by the name of the parameter and then of the state entry.
type SavedStates<'a> = BTreeMap<&'a str, BTreeMap<&'a str, &'a TensorView<'a>>>;

impl<B: StepBackend> MuonAdamW<B> {
    /// Writes the state, options and step counters to a safetensors file. An old file is replaced
    /// only when the new one is complete and on the disk.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        self.encode(|pieces| archive::write_file(path, pieces).map_err(io_error("write", path)))
    }

    /// The bytes that [`MuonAdamW::save`] writes.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        self.encode(|pieces| {
            let mut bytes = memory::with_capacity(pieces.iter().map(|piece| piece.len()).sum())?;
            pieces.iter().for_each(|piece| bytes.extend_from_slice(piece));
            Ok(bytes)
        })
    }

    fn encode<T>(&self, write: impl FnOnce(&[Cow<'_, [u8]>]) -> Result<T>) -> Result<T> {
        self.check_options()?; // A learning rate out of range would make a file that cannot load.
        let headers: Vec<Header> = (0..self.groups.len()).map(|group| self.header(group)).collect();
        let header = serde_json::to_string(&headers).map_err(cannot_encode)?;
        let mut buffers = Vec::new();
        for (parameter, &index) in &self.indices {
            for (entry, tensor) in &self.states[index] {
                buffers.push((format!("{parameter}/{entry}"), B::download(tensor)?));
            }
        }
        let tensors = buffers.iter().map(|(key, it)| Ok((key.clone(), archive::tensor(it)?)));
        write(&Archive { header, tensors: tensors.collect::<Result<_>>()? }.encode()?)
    }

    fn header(&self, index: usize) -> Header {
        let (group, all, own) = (&self.groups[index], &self.counters, &self.counters.groups[index]);
        let counts = [own.steps, own.nonfinite, all.skipped_steps, all.skips_in_a_row];
        let numbers = COUNTERS.into_iter().zip(counts).chain([(FORMAT_KEY, FORMAT_VERSION)]);
        let mut settings = group.options.settings();
        settings.extend(numbers.map(|(name, number)| (name.into(), number.to_value())));
        let parameters = group.parameters.iter().map(|each| each.name.clone()).collect();
        Header { settings, initial_lr: self.initial_lrs[index], parameters }
    }

    /// Loads a checkpoint, or says all that does not fit. The next step then has the same bits as
    /// the one that the saved optimizer would have taken, if both store their state alike.
    pub fn load(&mut self, path: impl AsRef<Path>) -> Result<()> {
        self.load_bytes(&std::fs::read(&path).map_err(io_error("read", path.as_ref()))?)
    }

    /// [`MuonAdamW::load`] from memory.
    pub fn load_bytes(&mut self, bytes: &[u8]) -> Result<()> {
        let archive = Archive::decode(bytes)?;
        let headers: Vec<Header> = serde_json::from_str(&archive.header).map_err(damaged)?;
        let mut saved_states = SavedStates::new();
        for (key, tensor) in &archive.tensors {
            let (parameter, entry) = key.rsplit_once('/').unwrap_or_default();
            saved_states.entry(parameter).or_default().insert(entry, tensor);
        }
        let live: Vec<_> = self.groups.iter().map(describe_live).collect();
        let saved: Vec<_> = headers.iter().map(|it| describe_saved(it, &saved_states)).collect();
        let kept = checkpoint::check(&live, &saved, self.config.keep_execution_options)?;

        let (mut groups, mut states) = (self.groups.clone(), Vec::new());
        let mut counters = Counters { just_loaded: true, ..Counters::default() };
        for ((group, Header { settings, .. }), kept) in groups.iter_mut().zip(&headers).zip(kept) {
            group.options = checkpoint::merged_options(&group.options, settings, &kept)?;
            let [steps, nonfinite, skipped, in_a_row] =
                COUNTERS.map(|name| usize::from_value(&settings[name]).unwrap_or(0));
            counters.groups.push(GroupCounters { steps, nonfinite, norms: None });
            (counters.skipped_steps, counters.skips_in_a_row) = (skipped, in_a_row);
            for parameter in &group.parameters {
                let (mut state, tensors) = (State::new(), saved_states.get(&*parameter.name));
                let saved = |name: &str| archive::elements(tensors?.get(name)?);
                for (name, buffer) in convert(&parameter.schema(&group.options)?, saved)? {
                    state.insert(name, self.backend.upload(states.len(), name, buffer)?);
                }
                states.push(state);
            }
        }
        self.initial_lrs = headers.iter().map(|header| header.initial_lr).collect();
        (self.groups, self.states, self.counters) = (groups, states, counters);
        Ok(())
    }
}

fn describe_live(group: &Group) -> LiveGroup {
    let parameter = |each: &Parameter| (Some(each.name.clone()), each.shape.clone());
    let parameters = group.parameters.iter().map(parameter).collect();
    LiveGroup { options: group.options.clone(), parameters }
}

fn describe_saved(header: &Header, states: &SavedStates<'_>) -> SavedGroup {
    let parameter = |name: &String| {
        let entries = states.get(&**name).into_iter().flatten();
        let shape = |tensor| archive::elements(tensor).map(|_| tensor.shape().to_vec());
        (Some(name.clone()), entries.map(|(&key, &it)| (key.into(), shape(it))).collect())
    };
    let parameters = header.parameters.iter().map(parameter).collect();
    SavedGroup { settings: header.settings.clone(), parameters }
}

fn io_error(action: &str, path: &Path) -> impl Fn(std::io::Error) -> Error {
    move |error| {
        let message = format!("cannot {action} the checkpoint {path:?}: {error}");
        Error::Io { kind: error.kind(), message }
    }
}
