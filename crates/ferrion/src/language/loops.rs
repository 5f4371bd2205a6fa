//! Tile loops and branches.

use super::Block;
use super::trace::{Trace, current, misuse, step};
use ferrion_ir::builder::{self, Operand, TileProperty};
use ferrion_ir::{Result, Site};
use std::ops::Range;

const MAX_BLOCK_SIZE: u64 = 1 << 20;

/// One step of one dimension of a loop. In a subscript it picks its range, and in a shape it stands for its
/// block size.
#[derive(Clone, Copy, Debug)]
pub struct Tile(Option<(u64, builder::Tile)>);

impl Tile {
    /// Its first position.
    #[track_caller]
    pub fn begin(self) -> Block {
        self.property(TileProperty::Begin)
    }

    /// The position after its last.
    #[track_caller]
    pub fn end(self) -> Block {
        self.property(TileProperty::End)
    }

    /// Its first position divided by the block size.
    #[track_caller]
    pub fn id(self) -> Block {
        self.property(TileProperty::Id)
    }

    /// The position of each of its lanes.
    #[track_caller]
    pub fn index(self) -> Block {
        self.property(TileProperty::Index)
    }

    #[track_caller]
    fn property(self, property: TileProperty) -> Block {
        Block::or_lost(step(|trace| {
            let tile = trace.tile(self)?;
            let value = trace.builder()?.tile_property(tile, property);
            trace.wrap(value)
        }))
    }
}

/// Its block size.
impl From<Tile> for Block {
    #[track_caller]
    fn from(tile: Tile) -> Block {
        tile.property(TileProperty::BlockSize)
    }
}

/// A tuned block size that several loops and shapes can share.
#[derive(Clone, Copy, Debug)]
pub struct BlockSize {
    site: Site,
    extent: Option<u64>,
}

impl BlockSize {
    /// `extent` is the length that it will tile, which guides the choice.
    #[track_caller]
    pub fn new(extent: usize) -> BlockSize {
        BlockSize { site: current(Trace::new_site), extent: Some(extent.max(1) as u64) }
    }

    fn operand(self, trace: &mut Trace) -> Result<Operand> {
        Ok(trace.builder()?.tuned_block_size(self.site, 1, MAX_BLOCK_SIZE, self.extent))
    }
}

impl From<BlockSize> for Block {
    #[track_caller]
    fn from(size: BlockSize) -> Block {
        Block::or_lost(step(|trace| size.operand(trace).and_then(|operand| trace.wrap(operand))))
    }
}

#[derive(Clone, Copy, Debug)]
enum Stride {
    Tuned,
    Fixed(usize),
    Shared(BlockSize),
}

/// One dimension of a loop: a length or a range, of `usize` or, in an inner loop, of [`Block`].
#[derive(Clone, Copy, Debug)]
pub struct Span {
    begin: Block,
    end: Block,
    stride: Stride,
}

/// A dimension whose block size can then be stated. Otherwise it is tuned.
pub fn span(range: impl Into<Span>) -> Span {
    range.into()
}

impl Span {
    /// Tiles of this many elements.
    pub fn by(self, block_size: usize) -> Span {
        Span { stride: Stride::Fixed(block_size), ..self }
    }

    /// Tiles of a shared size.
    pub fn by_shared(self, block_size: BlockSize) -> Span {
        Span { stride: Stride::Shared(block_size), ..self }
    }
}

macro_rules! spans {
    ($($type:ty),*) => {$(
        impl From<$type> for Span {
            fn from(end: $type) -> Span {
                Span { begin: 0.into(), end: end.into(), stride: Stride::Tuned }
            }
        }

        impl From<Range<$type>> for Span {
            fn from(range: Range<$type>) -> Span {
                Span { begin: range.start.into(), end: range.end.into(), stride: Stride::Tuned }
            }
        }
    )*};
}

spans!(usize, Block);

/// The dimensions of a loop: one [`Span`], or a tuple of up to four.
pub trait Spans {
    /// A [`Tile`], or a tuple with one for each dimension.
    type Tiles;
    #[doc(hidden)]
    fn spans(self) -> Vec<Span>;
    #[doc(hidden)]
    fn tiles(next: impl FnMut() -> Tile) -> Self::Tiles;
}

impl<S: Into<Span>> Spans for S {
    type Tiles = Tile;

    fn spans(self) -> Vec<Span> {
        vec![self.into()]
    }

    fn tiles(mut next: impl FnMut() -> Tile) -> Tile {
        next()
    }
}

/// What a loop hands from each step to the next: a [`Block`], or a tuple of up to four of these.
pub trait Carried {
    #[doc(hidden)]
    fn blocks(self) -> Vec<Block>;
    #[doc(hidden)]
    fn rebuild(next: &mut dyn FnMut() -> Block) -> Self;
}

impl Carried for Block {
    fn blocks(self) -> Vec<Block> {
        vec![self]
    }

    fn rebuild(next: &mut dyn FnMut() -> Block) -> Block {
        next()
    }
}

impl Carried for () {
    fn blocks(self) -> Vec<Block> {
        Vec::new()
    }

    fn rebuild(_next: &mut dyn FnMut() -> Block) {}
}

macro_rules! tuples {
    ($(($($type:ident $value:ident),+))*) => {$(
        impl<$($type: Into<Span>),+> Spans for ($($type,)+) {
            type Tiles = ($(tuples!(@tile $type),)+);

            fn spans(self) -> Vec<Span> {
                let ($($value,)+) = self;
                vec![$($value.into()),+]
            }

            fn tiles(mut next: impl FnMut() -> Tile) -> Self::Tiles {
                $(let $value = next();)+
                ($($value,)+)
            }
        }

        impl<$($type: Carried),+> Carried for ($($type,)+) {
            fn blocks(self) -> Vec<Block> {
                let ($($value,)+) = self;
                [$($value.blocks()),+].concat()
            }

            fn rebuild(next: &mut dyn FnMut() -> Block) -> Self {
                ($($type::rebuild(next),)+)
            }
        }
    )*};
    (@tile $type:ident) => { Tile };
}

tuples!((A a, B b) (A a, B b, C c) (A a, B b, C c, D d));

/// A loop over tiles. Outermost, it is a root loop, whose steps run in parallel and in no order; a kernel's
/// root loops run one after another. Inside another loop its steps run in order.
#[track_caller]
pub fn tile<S: Spans>(spans: S, body: impl FnOnce(S::Tiles)) {
    if current(|trace| trace.is_in_loop()) {
        return fold(spans, (), |(), tiles| body(tiles));
    }
    let spans = spans.spans();
    let tiles = step(|trace| {
        trace.open_root();
        let open = |span| {
            let [begin, end, size] = trace.range(span)?;
            let root = trace.root()?;
            Ok(Tile(Some((root.id, root.builder.root_tile(begin, end, size)?))))
        };
        spans.into_iter().map(open).collect::<Result<Vec<_>>>()
    });
    body(rebuild_tiles::<S>(tiles));
    step(Trace::close_root);
}

/// An inner loop over tiles that carries values, as [`Iterator::fold`] does. They keep their dtype and shape.
#[track_caller]
pub fn fold<S: Spans, C: Carried>(spans: S, initial: C, body: impl FnOnce(C, S::Tiles) -> C) -> C {
    let (spans, initial) = (spans.spans(), initial.blocks());
    let (tiles, inside) = step(|trace| {
        let ranges = spans.iter().map(|&span| trace.range(span)).collect::<Result<Vec<_>>>()?;
        let (mut tiles, mut carried) = (Vec::new(), trace.operands(&initial)?);
        for [begin, end, size] in ranges {
            let root = trace.root()?;
            let (tile, inside) = root.builder.begin_tile_loop(begin, end, size, &carried)?;
            tiles.push(Tile(Some((root.id, tile))));
            carried = inside;
        }
        Ok((tiles, trace.wrap_all(carried)?))
    })
    .unzip();
    let successors = body(rebuild(inside), rebuild_tiles::<S>(tiles)).blocks();
    rebuild(step(|trace| {
        let names: Vec<String> =
            (0..successors.len()).map(|index| format!("carried value {index}")).collect();
        let mut carried = trace.operands(&successors)?;
        for _ in &spans {
            carried = trace.builder()?.end_loop(&carried, &names)?;
        }
        trace.wrap_all(carried)
    }))
}

/// Runs `body` in the programs where `condition`, a single boolean, holds.
#[track_caller]
pub fn when(condition: Block, body: impl FnOnce()) {
    step(|trace| trace.operand(condition).and_then(|condition| trace.builder()?.begin_if(condition)));
    body();
    step(|trace| {
        trace.builder().and_then(|builder| builder.begin_else().and_then(|()| builder.end_if(&[], &[], &[])))
    });
}

fn rebuild<C: Carried>(blocks: Option<Vec<Block>>) -> C {
    let mut blocks = blocks.into_iter().flatten();
    C::rebuild(&mut || Block::or_lost(blocks.next()))
}

fn rebuild_tiles<S: Spans>(tiles: Option<Vec<Tile>>) -> S::Tiles {
    let mut tiles = tiles.into_iter().flatten();
    S::tiles(|| tiles.next().unwrap_or(Tile(None)))
}

impl Trace {
    pub(super) fn tile(&mut self, tile: Tile) -> Result<builder::Tile> {
        let (root, tile) = tile.0.ok_or_else(|| misuse("this tile comes from a trace that failed"))?;
        self.builder_of(root).map(|_| tile)
    }

    fn wrap_all(&mut self, operands: Vec<Operand>) -> Result<Vec<Block>> {
        operands.into_iter().map(|operand| self.wrap(operand)).collect()
    }

    /// A dimension's begin, end and block size.
    fn range(&mut self, span: Span) -> Result<[Operand; 3]> {
        let (begin, end) = (self.operand(span.begin)?, self.operand(span.end)?);
        let extent = match (begin, end) {
            (Operand::Int(begin), Operand::Int(end)) => Some((end - begin).max(1) as u64),
            _ => None,
        };
        let size = match span.stride {
            Stride::Tuned => BlockSize { site: self.new_site(), extent }.operand(self)?,
            Stride::Shared(size) => size.operand(self)?,
            Stride::Fixed(size) => self.builder()?.given_block_size(Operand::Int(size as i128))?,
        };
        Ok([begin, end, size])
    }
}
