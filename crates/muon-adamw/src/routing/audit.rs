//! Checks that an optimizer holds exactly the trainable parameters of a model.

use std::collections::{BTreeSet, HashMap};

use crate::options::Algorithm;
use crate::{Error, Result};

/// One name of a parameter of the model. A tied parameter is listed once under each name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ModelParameter {
    /// Equal for the names of one tensor, and different otherwise.
    pub id: usize,
    /// Its path in the model.
    pub name: String,
    /// Whether it gets gradients.
    pub trainable: bool,
}

/// A parameter that an optimizer holds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HeldParameter {
    /// As in [`ModelParameter::id`].
    pub id: usize,
    /// The names under which the optimizer knows it, if any.
    pub names: Vec<String>,
}

/// One group of an optimizer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HeldGroup {
    /// Its side, if the optimizer is a hybrid.
    pub algorithm: Option<Algorithm>,
    /// Whether routing made it, so that each member's names are all that it then had.
    pub routed: bool,
    /// Its parameters.
    pub members: Vec<HeldParameter>,
}

/// Returns notes on what is allowed but may surprise: frozen parameters, and an idle Muon side.
///
/// The error lists every trainable parameter that is missing or doubled, every held one that the
/// model lacks and, in routed groups, every one whose names or ties have changed.
pub fn audit(model: &[ModelParameter], groups: &[HeldGroup]) -> Result<Vec<String>> {
    let mut names: HashMap<usize, Vec<&str>> = HashMap::new();
    let mut distinct = Vec::new();
    for parameter in model {
        let known = names.entry(parameter.id).or_default();
        distinct.extend(known.is_empty().then_some(parameter));
        known.push(&parameter.name);
    }

    let mut holders: HashMap<usize, Vec<usize>> = HashMap::new();
    let (mut stale, mut changed) = (Vec::new(), Vec::new());
    for (place, group) in groups.iter().enumerate() {
        for (index, member) in group.members.iter().enumerate() {
            holders.entry(member.id).or_default().push(place);
            let then: Vec<&str> = member.names.iter().map(String::as_str).collect();
            match names.get(&member.id) {
                None if then.is_empty() => stale.push(format!("group {place}, parameter {index}")),
                None => stale.push(quoted(&then)),
                Some(now) if group.routed && as_set(now) != as_set(&then) => {
                    changed.push(format!("{} is now {}", quoted(&then), quoted(now)));
                }
                Some(_) => {}
            }
        }
    }

    let (mut missing, mut doubled, mut frozen, mut held_frozen) = (vec![], vec![], vec![], 0);
    for parameter in distinct {
        let name = quoted(&[&parameter.name]);
        let places = holders.get(&parameter.id).map_or(&[][..], Vec::as_slice);
        if places.len() > 1 {
            doubled.push(format!("{name} (groups {places:?})"));
        }
        if !parameter.trainable {
            held_frozen += usize::from(!places.is_empty());
            frozen.push(name);
        } else if places.is_empty() {
            missing.push(name);
        }
    }

    let rebuild = match groups.iter().any(|group| group.routed) {
        true => "If the model changed after routing, call optimizer.reroute(model)",
        false => "Build the optimizer after the last change to the model",
    };
    let kinds = [
        ("trainable but missing from the optimizer", missing, rebuild),
        ("doubled, and so updated more than once a step", doubled, "List each parameter once"),
        ("in the optimizer but no longer in the model", stale, rebuild),
        ("renamed, tied or untied since routing", changed, rebuild),
    ];
    let found = kinds.into_iter().filter(|(_, items, _)| !items.is_empty());
    let faults: Vec<String> =
        found.map(|(kind, items, fix)| format!("{kind}: {}. {fix}.", items.join(", "))).collect();
    if faults.is_empty() {
        Ok(notes(&frozen, held_frozen, groups))
    } else {
        Err(Error::Routing(faults))
    }
}

fn notes(frozen: &[String], held_frozen: usize, groups: &[HeldGroup]) -> Vec<String> {
    const SHOWN: usize = 5;
    let mut notes = Vec::new();
    if !frozen.is_empty() {
        let more = if frozen.len() > SHOWN { ", ..." } else { "" };
        let first = frozen[..frozen.len().min(SHOWN)].join(", ");
        let count = frozen.len();
        notes
            .push(format!("{count} frozen, {held_frozen} of them in the optimizer: {first}{more}"));
    }
    let sides =
        groups.iter().filter(|group| !group.members.is_empty()).map(|group| group.algorithm);
    if sides.collect::<BTreeSet<_>>() == [Some(Algorithm::AdamW)].into() {
        notes.push("the Muon side got nothing, so this optimizer is plain AdamW".into());
    }
    notes
}

fn as_set<'a>(names: &[&'a str]) -> BTreeSet<&'a str> {
    names.iter().copied().collect()
}

fn quoted(names: &[&str]) -> String {
    names.iter().map(|name| format!("'{}'", name.escape_debug())).collect::<Vec<_>>().join(" = ")
}
