//! What tracing reveals of a function: its root loops, and the choices that a config makes for it.

use crate::Key;
use ferrion_codegen::BlockSizes;
use ferrion_ir::{Kernel, Site, SymbolDef};
use std::collections::BTreeMap;
use std::sync::Arc;

/// The part of a config that host code sees, and that may therefore change what is traced.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct HostValues {
    pub block_sizes: BlockSizes,
    /// Each value as JSON text.
    pub tunables: BTreeMap<String, String>,
}

/// One entry of a config's `block_sizes`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BlockSite {
    pub id: Site,
    pub min: u64,
    pub max: u64,
    pub extent: Option<u64>,
    /// Whether host code asks for it.
    pub registered: bool,
}

#[derive(Clone, Debug)]
pub struct Tunable {
    pub name: String,
    /// JSON text, as are the values.
    pub default: String,
    pub values: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct Outline {
    /// The front end's own number for it.
    pub id: usize,
    pub roots: Vec<Arc<Kernel>>,
    /// In source order.
    pub sites: Vec<BlockSite>,
    pub tunables: Vec<Tunable>,
}

impl Outline {
    /// `registered` lists the sites that host code asked for; the others are read from the kernels. A site
    /// that several loops share gets the bounds that suit them all.
    pub fn new(
        id: usize,
        roots: Vec<Arc<Kernel>>,
        registered: Vec<BlockSite>,
        mut tunables: Vec<Tunable>,
    ) -> Outline {
        // Values are compared as text, so all must be spelled as a parsed config spells them.
        for text in
            tunables.iter_mut().flat_map(|tunable| tunable.values.iter_mut().chain([&mut tunable.default]))
        {
            *text = text.parse::<serde_json::Value>().unwrap_or_default().to_string();
        }
        let mut sites: BTreeMap<Site, BlockSite> =
            registered.into_iter().map(|site| (site.id, site)).collect();
        for site in roots.iter().flat_map(|kernel| sites_of(kernel)) {
            let known = sites.entry(site.id).or_insert(site);
            known.min = known.min.max(site.min);
            known.max = known.max.min(site.max).max(known.min);
        }
        Outline { id, roots, sites: sites.into_values().collect(), tunables }
    }

    /// Gives each site the bounds that the kernel declares. The rules alone then judge a size that the user states.
    pub(super) fn admit_stated_sizes(&mut self) {
        for rule in self.roots.iter().flat_map(|kernel| &kernel.tile_rules) {
            for site in self.sites.iter_mut().filter(|site| site.id == rule.site) {
                (site.min, site.max) = rule.declared;
            }
        }
    }

    pub fn ranks(&self) -> Vec<usize> {
        self.roots.iter().map(|kernel| kernel.grid.len()).collect()
    }
}

pub fn sites_of(kernel: &Kernel) -> impl Iterator<Item = BlockSite> {
    kernel.symbols.values().filter_map(|symbol| match *symbol {
        SymbolDef::Tuned { site, min, max, extent } => {
            Some(BlockSite { id: site, min, max, extent, registered: false })
        }
        _ => None,
    })
}

/// Equal for two traces that can share one executable. It leaves out the sizes that they happened to be traced with.
pub fn fingerprint(kernel: &Kernel) -> Key {
    let mut kernel = kernel.clone();
    for symbol in kernel.symbols.values_mut() {
        if let SymbolDef::Tuned { extent, .. } = symbol {
            *extent = None;
        }
    }
    Key::of(&[&kernel.to_string()])
}
