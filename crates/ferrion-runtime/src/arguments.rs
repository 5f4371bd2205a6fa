//! The arguments of a launch, and the check that they are what a kernel's signature states.

use crate::tuning::{LARGE, size_class, size_parameters};
use ferrion_ir::builder::gcd;
use ferrion_ir::{Condition, DType, EntityRef, Kernel, Size, SymbolDef, TensorParam};
use foldhash::fast::FixedState;
use smallvec::SmallVec;
use std::hash::{BuildHasher, Hasher};

/// Bytes in the widest access, and elements that a size must be a multiple of to allow it for any dtype.
const VECTOR: u64 = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Device {
    Cpu,
    Cuda(u32),
}

#[derive(Clone, Debug)]
pub struct TensorArgument {
    /// Of the first element.
    pub address: u64,
    pub device: Device,
    pub dtype: DType,
    pub sizes: SmallVec<[i64; 4]>,
    /// In elements.
    pub strides: SmallVec<[i64; 4]>,
}

impl TensorArgument {
    /// The elements from the first to the last, both included.
    #[inline]
    fn span(&self) -> u64 {
        let mut last = 0u64;
        for (&size, &stride) in self.sizes.iter().zip(&self.strides) {
            if size <= 0 {
                return 0;
            }
            last = last.saturating_add((size as u64 - 1).saturating_mul(stride as u64));
        }
        last.saturating_add(1)
    }

    /// The addresses from its first element to the end of its last.
    #[inline]
    pub fn bytes(&self) -> std::ops::Range<u64> {
        self.address..self.address.saturating_add(self.span().saturating_mul(self.dtype.bytes().into()))
    }

    /// The bytes of its runs of adjacent elements, and a number that divides the distance between any two runs.
    fn runs(&self) -> (u64, u64) {
        let dims = self.sizes.iter().zip(&self.strides).filter(|&(&size, _)| size > 1);
        let (run, period) = dims.fold((1, 0), |(run, period), (&size, &stride)| match stride {
            1 => (run + size as u64 - 1, period),
            _ => (run, gcd(period, stride as u64)),
        });
        let bytes = u64::from(self.dtype.bytes());
        (run * bytes, period * bytes)
    }

    /// Whether the runs of each lie in the gaps of the other, as two columns of one matrix do.
    #[cold]
    fn interleaves(&self, other: &TensorArgument) -> bool {
        let ((run, period), (other_run, other_period)) = (self.runs(), other.runs());
        let period = i128::from(gcd(period, other_period));
        let phase = (i128::from(other.address) - i128::from(self.address)).checked_rem_euclid(period);
        phase.is_some_and(|phase| phase >= run.into() && period - phase >= other_run.into())
    }

    /// Which fast paths its layout allows: a few bits, whatever its sizes.
    #[inline]
    fn layout_class(&self) -> u64 {
        let (mut inner, mut lengths) = (0, 0);
        for (dim, (&size, &stride)) in self.sizes.iter().zip(&self.strides).enumerate() {
            if size > 1 {
                inner = if stride == 1 { dim as u64 + 1 } else { inner };
                lengths |= if stride == 1 { size } else { stride } as u64;
            }
        }
        let in_bytes = lengths.wrapping_mul(self.dtype.bytes().into());
        let whole_vectors = [lengths, in_bytes, self.address].map(|number| number.is_multiple_of(VECTOR));
        whole_vectors.into_iter().fold(inner, |class, bit| class << 1 | u64::from(bit))
    }
}

/// A kernel's signature, laid out to be checked at every launch.
#[derive(Clone, Debug)]
pub struct Signature {
    tensors: Vec<TensorParam>,
    /// Scalars, each with the low bits that must be 0.
    multiples: Vec<(usize, u64)>,
    /// Scalars, each with the most that it may be.
    capacities: Vec<(usize, u64)>,
    conditions: Vec<Condition>,
    /// The scalars by whose classes a config is chosen.
    sizes: Vec<usize>,
    /// Pairs of tensors of which one is written, and whether the two may overlap.
    pairs: Vec<(usize, usize, bool)>,
    written: Vec<usize>,
}

impl Signature {
    pub fn of(kernel: &Kernel) -> Signature {
        let tensors: Vec<_> = kernel.tensors.values().cloned().collect();
        let multiples = (kernel.scalars.values().enumerate())
            .filter(|(_, scalar)| scalar.multiple_of > 1)
            .map(|(index, scalar)| (index, u64::from(scalar.multiple_of) - 1));
        let capacities = kernel.symbols.values().filter_map(|symbol| match *symbol {
            SymbolDef::Covering { length, capacity } => Some((length.index(), capacity)),
            _ => None,
        });
        let written = written_tensors(kernel);
        let pairs = (0..tensors.len())
            .flat_map(|second| (0..second).map(move |first| (first, second)))
            .filter(|(first, second)| written.contains(first) || written.contains(second))
            .map(|(first, second)| (first, second, tensors[first].alias_set == tensors[second].alias_set))
            .collect();
        Signature {
            tensors,
            multiples: multiples.collect(),
            capacities: capacities.collect(),
            conditions: kernel.conditions.clone(),
            sizes: size_parameters(kernel).into_iter().map(EntityRef::index).collect(),
            pairs,
            written,
        }
    }

    /// The positions of the tensors that the kernel writes.
    pub fn written(&self) -> &[usize] {
        &self.written
    }

    /// If every stated fact holds, the arguments' class. Code for weaker facts would be right for stronger
    /// ones, but slow; so a caller uses a kernel only for the class of arguments that it was traced with.
    #[inline]
    pub fn admit(&self, device: Device, tensors: &[TensorArgument], scalars: &[u64]) -> Option<u64> {
        let agree = |stated: &[Size], actual: &[i64]| {
            stated.len() == actual.len() && stated.iter().zip(actual).all(|(a, &b)| a.at_launch(scalars) == b)
        };
        let (mut class, mut largest) = (FixedState::default().build_hasher(), 0);
        let mut bytes: SmallVec<[std::ops::Range<u64>; 8]> = SmallVec::new();
        for (stated, tensor) in self.tensors.iter().zip(tensors) {
            let span = tensor.span();
            let holds = tensor.device == device
                && tensor.dtype == stated.dtype
                && agree(&stated.sizes, &tensor.sizes)
                && agree(&stated.strides, &tensor.strides)
                // A dimension of 1 broadcasts, so code for an unknown size is not code for that one.
                && !stated.sizes.iter().zip(&tensor.sizes).any(|pair| matches!(pair, (Size::Param(_), 1)))
                && (tensor.address & (u64::from(stated.alignment) - 1) == 0 || span == 0)
                && (stated.wide || span <= 1 << 31);
            if !holds {
                return None;
            }
            class.write_u64(tensor.layout_class());
            largest = largest.max(span);
            let length = span.saturating_mul(tensor.dtype.bytes().into());
            bytes.push(tensor.address..tensor.address.saturating_add(length));
        }
        for &(first, second, allowed) in &self.pairs {
            let (a, b) = (&bytes[first], &bytes[second]);
            if a.start.max(b.start) < a.end.min(b.end) {
                allowed.then(|| class.write_usize(first << 32 | second))?;
                // Whether programs race depends on which elements the two share.
                if !tensors[first].interleaves(&tensors[second]) {
                    class.write_u64(b.start.wrapping_sub(a.start));
                }
            }
        }
        for &(scalar, capacity) in &self.capacities {
            (scalars[scalar] <= capacity).then(|| class.write_u64(scalars[scalar].next_power_of_two()))?;
        }
        let divisible = self.multiples.iter().all(|&(scalar, low_bits)| scalars[scalar] & low_bits == 0);
        class.write_u32(largest.max(1).ilog2());
        if largest >= LARGE {
            self.sizes.iter().for_each(|&scalar| class.write_u32(size_class(scalars[scalar] as i64)));
        }
        let holds = divisible && self.conditions.iter().all(|condition| condition.holds(scalars));
        (holds && tensors.len() == self.tensors.len()).then(|| class.finish())
    }
}

pub(crate) fn written_tensors(kernel: &Kernel) -> Vec<usize> {
    let uses = ferrion_ir::program::tensor_uses(kernel);
    (0..uses.len()).filter(|&tensor| uses[tensor].writes).collect()
}
