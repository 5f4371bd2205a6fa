//! The part of a config that concerns one root loop.

use ferrion_ir::Site;
use std::collections::BTreeMap;

pub type BlockSizes = BTreeMap<Site, u64>;

/// How to run one kernel. Only the block sizes are needed: a back end derives whatever is left unset,
/// and ignores what means nothing on its target. No choice here changes a result beyond rounding.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Schedule {
    pub block_sizes: BlockSizes,
    /// The grid's dimensions, fastest first; empty when unset.
    pub loop_order: Vec<usize>,
    /// How many neighbouring rows of tiles are walked together, so that they share the cache.
    pub l2_grouping: Option<u32>,
    /// For each slice axis that can be cut into chunks, in order of first use: the chunk's length, or
    /// `None` to keep it whole if it fits.
    pub reduction_loops: Vec<Option<u64>>,
    /// Into how many ranges the inner loops, or else the longest slice, are split where that is possible.
    pub loop_parts: Option<u32>,
    /// Up to this many programs are not split, but run first, in a launch of their own.
    pub whole_programs: Option<u32>,
    pub num_warps: Option<u32>,
    pub num_stages: Option<u32>,
    /// Whether a fixed number of blocks walks over all the programs.
    pub persistent: Option<bool>,
    /// A back end's own choices. In a config they are keys of these names, which begin with `gpu_` or `cpu_`.
    pub options: BTreeMap<String, i64>,
}
