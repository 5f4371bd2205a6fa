//! Linear maps over bits, and the bits of a block's row-major position.

use crate::gpu::thread::Expr;
use ferrion_ir::Type;
use std::collections::BTreeMap;

/// The image of each input bit, lowest first. Images combine by XOR.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BitMap(pub Vec<u32>);

impl BitMap {
    pub fn identity(bits: usize) -> BitMap {
        BitMap((0..bits).map(|bit| 1 << bit).collect())
    }

    pub fn apply(&self, input: u32) -> u32 {
        self.0
            .iter()
            .enumerate()
            .filter(|(bit, _)| input >> bit & 1 == 1)
            .fold(0, |sum, (_, image)| sum ^ image)
    }

    /// This map and then `next`.
    pub fn then(&self, next: &BitMap) -> BitMap {
        BitMap(self.0.iter().map(|&image| next.apply(image)).collect())
    }

    /// The inverse of a map that only reorders bits.
    pub fn inverse(&self) -> Option<BitMap> {
        let source = |bit: usize| self.0.iter().position(|&image| image == 1 << bit).map(|from| 1 << from);
        (0..self.0.len()).map(source).collect::<Option<_>>().map(BitMap)
    }

    /// Every bit that some input can set.
    pub fn reach(&self) -> u32 {
        self.0.iter().fold(0, |all, image| all | image)
    }

    /// With only these bits of each image.
    pub fn masked(&self, mask: u32) -> BitMap {
        BitMap(self.0.iter().map(|image| image & mask).collect())
    }

    /// The map applied at run time. Bits that move equally far share a shift.
    pub fn of(&self, input: &Expr) -> Expr {
        let mut by_shift: BTreeMap<i32, u32> = BTreeMap::new();
        for (from, image) in self.0.iter().enumerate() {
            for to in (0..32).filter(|to| image >> to & 1 == 1) {
                *by_shift.entry(to - from as i32).or_default() |= 1 << from;
            }
        }
        let overlapping =
            self.0.iter().map(|image| image.count_ones()).sum::<u32>() > self.reach().count_ones();
        let terms = by_shift.into_iter().map(|(shift, mask)| input.field(mask, shift));
        terms.fold(Expr::int(0), |sum, term| if overlapping { sum ^ term } else { sum + term })
    }
}

/// How many bits of the position each dimension has.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shape(Vec<u32>);

impl Shape {
    pub fn new(lengths: &[u64]) -> Shape {
        Shape(lengths.iter().map(|length| length.ilog2()).collect())
    }

    pub fn of(ty: &Type) -> Shape {
        Shape::new(&ty.lengths())
    }

    pub fn rank(&self) -> usize {
        self.0.len()
    }

    pub fn bits(&self) -> usize {
        self.0.iter().sum::<u32>() as usize
    }

    /// The bits of one dimension, lowest first.
    pub fn bases(&self, dim: usize) -> Vec<u32> {
        let below: u32 = self.0[dim + 1..].iter().sum();
        (0..self.0[dim]).map(|bit| 1 << (below + bit)).collect()
    }

    pub fn mask(&self, dim: usize) -> u32 {
        self.bases(dim).iter().sum()
    }

    pub fn all(&self) -> Vec<u32> {
        BitMap::identity(self.bits()).0
    }

    /// The bits of `dim`, and then the others.
    pub fn starting_with(&self, dim: usize) -> Vec<u32> {
        let others = self.all().into_iter().filter(|basis| basis & self.mask(dim) == 0);
        self.bases(dim).into_iter().chain(others).collect()
    }

    /// The dimension that has `basis`.
    pub fn dim_of(&self, basis: u32) -> Option<usize> {
        (0..self.rank()).find(|&dim| self.mask(dim) & basis != 0)
    }

    /// From a position to its coordinate along `dim`.
    pub fn coordinate(&self, dim: usize) -> BitMap {
        let dims: Vec<_> = (0..self.rank()).map(|d| (d == dim).then_some(0)).collect();
        self.view_of(&Shape(vec![self.0[dim]]), &dims)
    }

    /// From a position in a view of this shape to the position in its `source`.
    pub fn view_of(&self, source: &Shape, dims: &[Option<usize>]) -> BitMap {
        let images =
            |d: usize| dims[d].map_or_else(|| vec![0; self.0[d] as usize], |from| source.bases(from));
        BitMap((0..self.rank()).rev().flat_map(images).collect())
    }

    /// From a position to the same one in `other`, which lacks `dim` or differs in it, at coordinate 0 there.
    pub fn ignoring(&self, dim: usize, other: &Shape) -> BitMap {
        let lost = usize::from(other.rank() < self.rank());
        let dims: Vec<_> =
            (0..self.rank()).map(|d| (d != dim).then(|| if d > dim { d - lost } else { d })).collect();
        self.view_of(other, &dims)
    }
}
