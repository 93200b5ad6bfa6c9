//! Catches keys that look like options but would be ignored.

use super::Options;

/// Options of the whole optimizer, which mean nothing in a group.
const WHOLE_OPTIMIZER: [&str; 4] =
    ["on_nonfinite", "track_updates", "keep_execution_options", "process_group"];

/// Other optimizers' names, and what to write here.
const PEERS: [(&[&str], &str); 13] = [
    (&["use_muon"], "algorithm='muon' or algorithm='adamw'"),
    (&["adjust_lr_fn", "adjust_lr"], "lr_scale"),
    (&["learning_rate"], "lr"),
    (&["adamw_lr", "adam_lr", "muon_lr", "fallback_lr_scale"], "lr in each group"),
    (&["wd", "adamw_wd", "adamw_weight_decay"], "weight_decay"),
    (&["mu", "muon_momentum"], "momentum"),
    (&["beta1", "beta2", "adamw_betas", "adam_betas"], "betas"),
    (&["epsilon", "adamw_eps", "adam_eps"], "eps"),
    (&["ns_epsilon"], "ns_eps"),
    (&["backend_steps", "ns_iters"], "ns_steps"),
    (&["cautious_wd"], "cautious_decay"),
    (&["muon_beta2"], "normuon_beta2"),
    (&["conv_mode", "flatten"], "muon_shape"),
];

/// Why `key` must not be kept as a user's own entry, if it must not.
pub fn mistaken_name(key: &str) -> Option<String> {
    if Options::NAMES.contains(&key) {
        return None;
    }
    if WHOLE_OPTIMIZER.contains(&key) {
        return Some(format!("{key} applies to the whole optimizer; pass it to the constructor"));
    }
    if let Some((_, ours)) = PEERS.iter().find(|(names, _)| names.contains(&key)) {
        return Some(format!(
            "{key} is another optimizer's option and would be ignored; use {ours}"
        ));
    }
    let lowercase = key.to_lowercase();
    Options::NAMES
        .iter()
        .chain(&WHOLE_OPTIMIZER)
        .map(|name| (strsim::damerau_levenshtein(&lowercase, name), name))
        // Short names are a typo away from many honest keys.
        .filter(|(distance, name)| *distance <= (name.len() / 5).min(2))
        .min()
        .map(|(_, name)| format!("{key} is not an option; did you mean {name}?"))
}
