//! The dimension along which each block's lanes share a vector.
//!
//! Loads prefer the dimension that is contiguous in memory, and the preference flows on to their users,
//! the larger block winning. A dot may compute its result or the transpose, and takes whichever needs less
//! repacking. In attention that puts the queries along the lanes, and every reduction across vectors.

use super::Analysis;
use super::lower::Arithmetic;
use ferrion_ir::{Access, DType, Inst, Kernel, Op, Region, SecondaryMap, Value};
use ferrion_opt::analysis::Indices;

/// A dimension shorter than this gives way to a longer one, contiguous or not.
pub const SHORTEST_VECTOR: u64 = 4;

/// Cycles for one vector of an operand that is copied as it lies, and for one that is transposed.
const COPY_CYCLES: f64 = 2.0;
pub const TRANSPOSE_CYCLES: f64 = 5.0;

#[derive(Clone, Copy, PartialEq)]
struct Preference {
    dim: usize,
    /// How many elements would have to be gathered along another dimension.
    weight: u64,
}

#[derive(Default)]
pub struct Layout {
    preferences: SecondaryMap<Value, Option<Preference>>,
}

/// How many elements apart the neighbours along `dim` lie, if that is a known constant.
pub fn access_stride(kernel: &Kernel, indices: &Indices, access: &Access, dim: usize) -> Option<i64> {
    if access.base.is_some_and(|base| indices[base].dims[dim].step != Some(0)) {
        return None;
    }
    access.indices.iter().zip(&kernel.tensors[access.tensor].strides).try_fold(
        0i64,
        |sum, (&index, stride)| match (indices[index].dims[dim].step, stride.constant()) {
            (Some(0), _) | (_, Some(0)) => Some(sum),
            (step, stride) => sum.checked_add(step?.checked_mul(stride?)?),
        },
    )
}

fn is_long_enough(lengths: &[u64], dim: usize) -> bool {
    lengths[dim] > 1 && lengths.iter().all(|&other| lengths[dim] >= other.min(SHORTEST_VECTOR))
}

/// The last dimension that is worth a vector.
pub fn default_dim(lengths: &[u64]) -> Option<usize> {
    (0..lengths.len()).rfind(|&dim| is_long_enough(lengths, dim))
}

/// The dimension along which an access is contiguous.
pub fn contiguous_dim(kernel: &Kernel, indices: &Indices, access: &Access, lengths: &[u64]) -> Option<usize> {
    (0..lengths.len())
        .rfind(|&dim| is_long_enough(lengths, dim) && access_stride(kernel, indices, access, dim) == Some(1))
}

impl Layout {
    pub fn preferred(&self, value: Value) -> Option<usize> {
        self.preferences[value].map(|preference| preference.dim)
    }

    /// The preference of a loop that computes all of `values`, which have the same axes.
    pub fn preferred_by_all(&self, values: &[Value]) -> Option<usize> {
        self.strongest(values).map(|preference| preference.dim)
    }

    fn strongest(&self, values: &[Value]) -> Option<Preference> {
        values.iter().filter_map(|&value| self.preferences[value]).max_by_key(|it| (it.weight, it.dim))
    }
}

impl Analysis<'_> {
    /// `None` if the block has one element.
    pub fn vector_dim(&self, value: Value) -> Option<usize> {
        self.layout.preferred(value).or_else(|| default_dim(&self.kernel.ty(value).lengths()))
    }

    /// The dimension along which most of a block's elements are contiguous where they lie now.
    pub fn firm_dim(&self, value: Value) -> Option<usize> {
        let firm = self.layout.preferences[value].filter(|it| it.weight >= self.kernel.ty(value).elements());
        firm.map(|preference| preference.dim)
    }

    /// Bit `n` of `flipped_dots` makes the `n`th dot take the form that looks dearer.
    pub fn choose_layout(&mut self, flipped_dots: u64) {
        let insts = self.kernel.walk(self.kernel.body);
        // The second round sees what each loop yields.
        for _ in 0..2 {
            let mut flips = flipped_dots;
            for &inst in &insts {
                self.visit(inst, flips & 1 == 1);
                flips >>= u32::from(matches!(self.kernel.insts[inst].op, Op::Dot { .. }));
            }
        }
    }

    fn visit(&mut self, inst: Inst, flip: bool) {
        let kernel = self.kernel;
        let data = &kernel.insts[inst];
        let yields = |region: Region| &kernel.regions[region].yields;
        for (position, &result) in data.results.iter().enumerate() {
            let lengths = self.kernel.ty(result).lengths();
            let elements = self.kernel.ty(result).elements();
            let of = |value: Value| self.layout.preferences[value];
            let preference = match &data.op {
                Op::Dot { .. } => {
                    let dim = self.dot_dim(inst, flip);
                    self.layout.preferences[result] =
                        Some(Preference { dim, weight: elements.saturating_mul(2) });
                    continue;
                }
                Op::View { source, dims } => of(*source).and_then(|it| {
                    Some(Preference { dim: dims.iter().position(|&dim| dim == Some(it.dim))?, ..it })
                }),
                Op::Load(access) => match contiguous_dim(self.kernel, &self.indices, access, &lengths) {
                    Some(dim) => Some(Preference { dim, weight: elements }),
                    None => self.layout.strongest(&access.indices).filter(|it| it.weight == elements),
                },
                Op::Gather { index, .. } => of(*index),
                Op::Reduce { inputs, dim, .. } => (self.layout.strongest(inputs).filter(|it| it.dim != *dim))
                    .map(|it| Preference { dim: it.dim - usize::from(it.dim > *dim), ..it }),
                Op::Reshape(_) => None,
                Op::For { body, inits, .. } | Op::While { body, inits, .. } => {
                    of(yields(*body)[position]).or(of(inits[position]))
                }
                Op::If { then, otherwise, .. } => {
                    self.layout.strongest(&[yields(*then)[position], yields(*otherwise)[position]])
                }
                op => self.layout.strongest(&op.operands()),
            };
            let preference = preference.filter(|it| is_long_enough(&lengths, it.dim));
            self.layout.preferences[result] = if self.storage.is_stored(result) {
                let dim = preference.map(|it| it.dim).or_else(|| default_dim(&lengths));
                // Until the body has been seen, what a loop carries should sway nothing.
                let is_open = preference.is_none() && matches!(data.op, Op::For { .. } | Op::While { .. });
                dim.map(|dim| Preference { dim, weight: if is_open { 0 } else { elements } })
            } else {
                preference
            };
        }
        if matches!(data.op, Op::For { .. } | Op::While { .. }) {
            for region in data.op.regions() {
                for (&param, &result) in
                    self.kernel.regions[region].params.iter().rev().zip(data.results.iter().rev())
                {
                    self.layout.preferences[param] = self.layout.preferences[result];
                }
            }
        }
    }

    fn dot_dim(&self, inst: Inst, flip: bool) -> usize {
        let rank = self.kernel.ty(self.kernel.insts[inst].results[0]).rank();
        let cycles = |dim| self.dot_cycles(inst, dim);
        // Results are mostly stored by rows, so the transpose has to be undone in the end.
        let undoing = self.kernel.ty(self.kernel.insts[inst].results[0]).elements() as f64
            / self.target.isa.lanes() as f64;
        let transposed = cycles(rank - 2) + undoing / 2.0 < cycles(rank - 1);
        if transposed != flip { rank - 2 } else { rank - 1 }
    }

    pub fn arithmetic(&self, lhs: Value, acc: Value) -> Arithmetic {
        let depth = self.kernel.ty(lhs).lengths().pop().unwrap_or(1);
        Arithmetic::choose(self.target, self.kernel.dtype(lhs), self.kernel.dtype(acc), depth)
    }

    /// With vectors along `lane_dim` of a dot's result: the operand that is broadcast, the one that is read by
    /// vectors, and the result's other dimension.
    pub fn dot_roles(&self, [lhs, rhs, acc]: [Value; 3], lane_dim: usize) -> (Value, Value, usize) {
        let last = self.kernel.ty(acc).rank() - 1;
        if lane_dim == last { (lhs, rhs, last - 1) } else { (rhs, lhs, last) }
    }

    /// What a dot takes with vectors along `dim` of its result, packing included.
    pub fn dot_cycles(&self, inst: Inst, dim: usize) -> f64 {
        let Analysis { kernel, uses, storage, layout, .. } = self;
        let lanes = self.target.isa.lanes();
        let Op::Dot { lhs, rhs, acc, .. } = kernel.insts[inst].op else { return 0.0 };
        let lengths = kernel.ty(acc).lengths();
        let (broadcast, vector, _) = self.dot_roles([lhs, rhs, acc], dim);
        let vectors = lengths[dim].div_ceil(lanes) as f64;
        // With one vector to a row, every multiplication needs a load of its own.
        let registers = f64::from(self.arithmetic(lhs, acc).element.bytes()) / 4.0;
        let multiplying = vectors
            * registers
            * kernel.ty(broadcast).elements() as f64
            * if vectors > 1.0 { 0.5 } else { 0.6 };
        let packing = |operand: Value, cycles: f64| {
            let is_invariant = uses.home(kernel, operand) != uses.place(inst).0;
            kernel.ty(operand).elements() as f64 / lanes as f64 * cycles
                / if is_invariant { 16.0 } else { 1.0 }
        };
        let conversion = if kernel.dtype(lhs) == DType::F32 { 0.0 } else { COPY_CYCLES };
        let vector_cycles = match layout.preferred(vector) {
            Some(preferred) if preferred != dim => TRANSPOSE_CYCLES + conversion,
            _ if storage.is_stored(vector) => conversion,
            _ => COPY_CYCLES,
        };
        let is_strided = !storage.is_stored(broadcast) && layout.preferred(broadcast) != Some(dim);
        let broadcast_cycles = if is_strided { COPY_CYCLES } else { conversion };
        multiplying + packing(vector, vector_cycles) + packing(broadcast, broadcast_cycles)
    }
}
