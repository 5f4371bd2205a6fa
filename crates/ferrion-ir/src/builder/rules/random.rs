//! Random numbers: Philox 4x32 with 10 rounds (Salmon et al., SC 2011), a pure function of a seed and an
//! offset. An element's offset is its position in the whole iteration space, so block sizes do not matter.

use crate::builder::core::lane::Lane;
use crate::builder::{Block, Builder, Operand, Tile};
use crate::{Axis, BinaryOp, DType, ErrorKind, Result, UnaryOp, Value, named_enum};
use std::collections::BTreeSet;

const ROUNDS: usize = 10;
const MULTIPLIERS: [i64; 2] = [0xD251_1F53, 0xCD9E_8D57];
const KEY_STEPS: [i64; 2] = [0x9E37_79B9, 0xBB67_AE85];
/// Just under 2^-31, so that the greatest integer still gives less than 1.
const UNIFORM_SCALE: f64 = 4.656_612_734_2e-10;
/// Keeps the logarithm of the Box-Muller transform finite.
const LEAST_UNIFORM: f64 = 1e-7;
/// An odd step, so that its multiples are distinct seeds.
const GOLDEN_RATIO: i64 = 0x9E37_79B9_7F4A_7C15_u64 as i64;
/// The extent of a jagged range, whose true length depends on the rows that share a tile.
const JAGGED_EXTENT: i128 = 1 << 32;

named_enum! {
    Distribution {
        /// `F32` in `[0, 1)`.
        Uniform = "uniform",
        /// Four such blocks, one from each word.
        FourUniform = "uniform4",
        /// `F32` with mean 0 and variance 1.
        Normal = "normal",
        /// `I64` in `[0, 2^31]`.
        Magnitude = "magnitude",
    }
}

/// The low and the high half of a `U64`.
fn halves(wide: Lane<'_>) -> [Lane<'_>; 2] {
    [wide, wide >> 32].map(|half| half.to(DType::U32))
}

fn philox<'a>(seed: Lane<'a>, offset: Lane<'a>) -> [Lane<'a>; 4] {
    let (mut key, [low, high]) = (halves(seed), halves(offset));
    let mut words = [low, high, low.like(0), low.like(0)];
    for _ in 0..ROUNDS {
        let [[low0, high0], [low2, high2]] =
            [0, 1].map(|at| halves(words[2 * at].to(DType::U64) * MULTIPLIERS[at]));
        words = [high2 ^ words[1] ^ key[0], low2, high0 ^ words[3] ^ key[1], low0];
        key = [key[0] + KEY_STEPS[0], key[1] + KEY_STEPS[1]];
    }
    words
}

fn uniform(word: Lane<'_>) -> Lane<'_> {
    let signed = word.bitcast(DType::I32);
    (signed ^ (signed >> 31)).to(DType::F32) * UNIFORM_SCALE
}

fn sample(distribution: Distribution, words: [Lane<'_>; 4]) -> Vec<Lane<'_>> {
    match distribution {
        Distribution::Uniform => vec![uniform(words[0])],
        Distribution::FourUniform => words.map(uniform).into(),
        Distribution::Normal => {
            let radius = (uniform(words[0]).max(LEAST_UNIFORM).log() * -2.0).sqrt();
            vec![radius * (uniform(words[1]) * std::f64::consts::TAU).unary(UnaryOp::Cos)]
        }
        Distribution::Magnitude => vec![words[0].bitcast(DType::I32).to(DType::I64).abs()],
    }
}

impl Builder {
    /// One random number for each of `offsets`; `seed` broadcasts with them.
    pub fn random(
        &mut self,
        distribution: Distribution,
        seed: Operand,
        offsets: Operand,
    ) -> Result<Vec<Block>> {
        if !self.dtype(seed).is_int() || !self.dtype(offsets).is_int() {
            let cause = "the seed and the offsets of random numbers must be integers";
            return Err(self.error(ErrorKind::InvalidApiUsage, cause, ""));
        }
        let inputs = [seed, offsets].map(|input| {
            let signed = self.to(input, DType::I64);
            Block { value: self.bitcast(signed.value, DType::U64), ..signed }
        });
        let (axes, inputs) = self.align(&inputs)?;
        let values: Vec<Value> = self.with_lanes(&[inputs[0].value, inputs[1].value], |lanes| {
            sample(distribution, philox(lanes[0], lanes[1])).iter().map(|lane| lane.value).collect()
        });
        let values: Vec<Value> = values.into_iter().map(|value| self.splat(value, &axes)).collect();
        Ok(values.into_iter().map(|value| self.derived(value, &inputs)).collect())
    }

    /// The row-major position of each element of a block of this shape, where a tile's axis counts with the
    /// tile's index and the extent of its whole loop.
    pub fn random_offsets(&mut self, shape: &[Operand]) -> Result<Block> {
        let axes = self.axes_for(shape)?;
        let mut offsets = self.int(DType::I64, 0);
        for dim in 0..axes.len() {
            let (index, extent) = self.coordinate(axes[dim])?;
            let (index, extent) = (self.cast(index, DType::I64), self.convert(extent, DType::I64));
            let (index, outer) =
                (self.spread(index, &[dim], &axes), self.binary(BinaryOp::Mul, offsets, extent));
            offsets = self.binary(BinaryOp::Add, outer, index);
        }
        Ok(offsets.into())
    }

    /// `seed`, made different for each program and each turn that the offsets of `shape` do not tell apart.
    pub fn own_seed(&mut self, seed: Operand, shape: &[Operand]) -> Result<Operand> {
        let mut counted = Vec::new();
        for tile in self.axes_for(shape)?.into_iter().filter_map(|axis| self.running_tile(axis)) {
            counted.push(tile);
            for outer in self.running_tiles().filter(|&outer| outer < tile) {
                let cuts_it = |&inner: &Tile| {
                    self.tiles[inner].range == [self.tiles[outer].begin, self.tiles[outer].end]
                };
                counted.extend(counted.last().is_some_and(cuts_it).then_some(outer));
            }
        }
        // How many turns a tuned tile makes must not show.
        let is_tuned =
            |&tile: &Tile| self.tiles[tile].scope.0 > 0 && self.static_lanes(self.tiles[tile].axis).is_none();
        counted.extend(self.running_tiles().filter(is_tuned));
        let is_counted =
            |index: Value| counted.iter().any(|&tile| self.tiles[tile].begin.value() == Some(index));
        let open =
            self.loops.keys().copied().filter(|&index| self.depth(index).is_some() && !is_counted(index));
        let (open, mut seed) = (BTreeSet::from_iter(open), self.convert(seed, DType::I64));
        for index in open.into_iter().chain(self.while_turns()) {
            let index = self.cast(index, DType::I64);
            seed = self.formula([seed, index], |[seed, index]| (seed + index) * GOLDEN_RATIO);
        }
        Ok(Operand::Scalar(seed))
    }

    fn coordinate(&mut self, axis: Axis) -> Result<(Value, Operand)> {
        if let Some(tile) = self.running_tile(axis) {
            let [low, high] = [0, 1].map(|side| self.outermost_bound(tile, side));
            let extent = self.integer(BinaryOp::Sub, high, low);
            let extent = if self.is_jagged(axis) { Operand::Int(JAGGED_EXTENT) } else { extent };
            return Ok((self.tiles[tile].index, extent));
        }
        if self.static_lanes(axis).is_none() && self.bound(axis).is_none() {
            let cause = "these random numbers would depend on the block sizes, and repeat in every tile";
            let remedy = "Give a shape of tiles and constants, or call `hl.rand` with `offsets=`.";
            return Err(self.error(ErrorKind::InvalidApiUsage, cause, remedy));
        }
        Ok((self.iota(DType::I64, axis), self.length(axis)))
    }

    /// A bound of a tile's loop, or of the loop whose tile that loop cuts further.
    fn outermost_bound(&self, tile: Tile, side: usize) -> Operand {
        let enclosing = self.running_tiles().filter(|&outer| outer < tile).map(|outer| &self.tiles[outer]);
        enclosing.fold(self.tiles[tile].range[side], |bound, outer| {
            let cuts_it = bound.value().is_some() && bound == [outer.begin, outer.end][side];
            if cuts_it { outer.range[side] } else { bound }
        })
    }
}
