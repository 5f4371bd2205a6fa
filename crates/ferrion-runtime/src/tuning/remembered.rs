//! Tuned configs in the disk cache.

use super::{Outline, Policy, fingerprint, traced_class};
use crate::config::Config;
use crate::environment::log;
use crate::{Backend, Cache, Key, Kind};
use ferrion_ir::Result;
use ferrion_tune::Effort;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// The parts of the key, coarsest first, each with what it means when that part has changed.
const PARTS: [(&str, &str); 6] = [
    ("version", "by another version of Ferrion"),
    ("device", "for another device or compiler"),
    ("source", "before its source changed"),
    ("choices", "with other configs, overrides or tunables"),
    ("trace", "for other shapes, dtypes, constants or helper functions"),
    ("key", "for another value of key="),
];
/// Entries that agree in this many parts differ only in their arguments.
const SAME_FUNCTION: usize = 4;

#[derive(Serialize, Deserialize)]
struct Entry {
    config: serde_json::Value,
    effort: String,
    sizes: Vec<u64>,
    #[serde(flatten)]
    parts: BTreeMap<String, String>,
}

/// The entry of one function for one kind of arguments.
pub struct Remembered<'a> {
    cache: &'a Cache,
    policy: &'a Policy,
    device: String,
    parts: [String; PARTS.len()],
    key: Key,
}

impl<'a> Remembered<'a> {
    pub fn new(
        cache: &'a Cache,
        backend: &dyn Backend,
        policy: &'a Policy,
        outline: &Outline,
    ) -> Result<Self> {
        let digest = |text: String| Key::of(&[&text]).to_string();
        let roots: Vec<_> =
            outline.roots.iter().map(|kernel| (fingerprint(kernel), traced_class(kernel))).collect();
        let parts = [
            env!("CARGO_PKG_VERSION").to_owned(),
            backend.identity()?,
            digest(policy.source.clone()),
            digest(format!("{:?}", (&policy.configs, &policy.overrides, &policy.pinned))),
            digest(format!("{:?}", (roots, &outline.tunables))),
            policy.key.clone(),
        ];
        let key = Key::of(&parts.each_ref().map(String::as_str)).within(&policy.name);
        Ok(Remembered { cache, policy, device: backend.name(), parts, key })
    }

    /// The config that a search of at least this effort found.
    pub fn recall(&self) -> Option<Config> {
        let name = &self.policy.name;
        let Some(stored) = self.cache.load(Kind::Config, self.key) else {
            log(|| format!("{name} has no tuned config: {}", self.explain_miss()));
            return None;
        };
        let entry: Entry = serde_json::from_slice(&stored).ok()?;
        let effort = Effort::from_name(&entry.effort)?;
        if effort < self.policy.effort && self.policy.configs.is_empty() {
            log(|| format!("{name} has no tuned config: it was tuned with the effort {}", effort.name()));
            return None;
        }
        Config::from_json(&entry.config).ok()
    }

    /// The winner for the arguments whose sizes are closest to these.
    pub fn nearest(&self) -> Option<Config> {
        let distance = |Entry { sizes, .. }: &Entry| {
            let apart = |(&a, &b): (&u64, &u64)| ((a as f64 + 1.0) / (b as f64 + 1.0)).ln().abs();
            let sum = sizes.iter().zip(&self.policy.sizes).map(apart).sum::<f64>();
            (sizes.len() == self.policy.sizes.len()).then_some(sum)
        };
        let relatives = self.relatives();
        let (_, entry) = (relatives.iter().filter(|entry| self.agreement(entry) >= SAME_FUNCTION))
            .filter(|entry| !self.policy.force || self.agreement(entry) < PARTS.len())
            .filter_map(|entry| Some((distance(entry)?, entry)))
            .min_by(|a, b| a.0.total_cmp(&b.0))?;
        log(|| format!("{} starts from the config for the sizes {:?}", self.policy.name, entry.sizes));
        Config::from_json(&entry.config).ok()
    }

    pub fn remember(&self, config: &Config) {
        let Policy { name, sizes, effort, .. } = self.policy;
        let parts = PARTS.iter().map(|(part, _)| part.to_string()).zip(self.parts.clone()).collect();
        let entry =
            Entry { config: config.to_json(), effort: effort.name().into(), sizes: sizes.clone(), parts };
        let label = format!("{name} {sizes:?} on {}: {}", self.device, entry.config);
        let text = serde_json::to_vec(&entry).expect("an entry is plain data");
        self.cache.store(Kind::Config, self.key, &label, &text);
    }

    fn explain_miss(&self) -> String {
        match self
            .relatives()
            .iter()
            .map(|entry| self.agreement(entry))
            .max()
            .and_then(|part| PARTS.get(part))
        {
            Some((_, change)) => format!("the closest one was tuned {change}"),
            None => "the cache has none under this name".into(),
        }
    }

    fn relatives(&self) -> Vec<Entry> {
        let stored = self.cache.relatives(Kind::Config, self.key);
        stored.iter().filter_map(|entry| serde_json::from_slice(entry).ok()).collect()
    }

    /// How many parts of the key `entry` shares, before the first that differs.
    fn agreement(&self, entry: &Entry) -> usize {
        PARTS
            .iter()
            .zip(&self.parts)
            .take_while(|((part, _), value)| entry.parts.get(*part) == Some(value))
            .count()
    }
}
