//! Checks that an optimizer holds exactly the trainable parameters of a model.

use std::collections::{BTreeSet, HashMap};

use itertools::Itertools;

use crate::error::quoted;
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

/// One group of an optimizer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HeldGroup {
    /// Its side, if the optimizer is a hybrid.
    pub algorithm: Option<Algorithm>,
    /// Whether routing made it, so that each member's names are all that it then had.
    pub routed: bool,
    /// Each parameter's [`ModelParameter::id`], and the names that the optimizer has for it.
    pub members: Vec<(usize, Vec<String>)>,
}

/// Returns notes on what is allowed but may surprise: frozen parameters, and an idle Muon side.
///
/// The error lists every trainable parameter that is missing or doubled, every held one that the
/// model lacks and, in routed groups, every one whose names or ties have changed.
pub fn audit(model: &[ModelParameter], groups: &[HeldGroup]) -> Result<Vec<String>> {
    let names = model.iter().map(|each| (each.id, each.name.clone())).into_group_map();
    let mut holders: HashMap<usize, Vec<usize>> = HashMap::new();
    let (mut stale, mut changed) = (Vec::new(), Vec::new());
    for (place, group) in groups.iter().enumerate() {
        for (index, (id, then)) in group.members.iter().enumerate() {
            holders.entry(*id).or_default().push(place);
            match names.get(id) {
                None if then.is_empty() => stale.push(format!("group {place}, parameter {index}")),
                None => stale.push(tied(then)),
                Some(now) if group.routed && BTreeSet::from_iter(now) != then.iter().collect() => {
                    changed.push(format!("{} is now {}", tied(then), tied(now)));
                }
                Some(_) => {}
            }
        }
    }

    let (mut missing, mut doubled, mut frozen, mut held_frozen) = (vec![], vec![], vec![], 0);
    for parameter in model.iter().unique_by(|parameter| parameter.id) {
        let name = quoted(&parameter.name);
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
    if !faults.is_empty() {
        return Err(Error::Routing(faults));
    }
    Ok(notes(&frozen, held_frozen, groups))
}

fn notes(frozen: &[String], held: usize, groups: &[HeldGroup]) -> Vec<String> {
    const SHOWN: usize = 5;
    let mut notes = Vec::new();
    if !frozen.is_empty() {
        let more = if frozen.len() > SHOWN { ", ..." } else { "" };
        let (count, first) = (frozen.len(), frozen.iter().take(SHOWN).format(", "));
        notes.push(format!("{count} frozen, {held} of them in the optimizer: {first}{more}"));
    }
    let filled = groups.iter().filter(|group| !group.members.is_empty());
    if filled.map(|group| group.algorithm).all_equal_value() == Ok(Some(Algorithm::AdamW)) {
        notes.push("the Muon side got nothing, so this optimizer is plain AdamW".into());
    }
    notes
}

fn tied(names: &[String]) -> String {
    names.iter().map(|name| quoted(name)).join(" = ")
}
