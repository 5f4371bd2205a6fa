//! The rules of the language: promotion, broadcasting, masks, indexing, loops and memory.

pub(super) mod broadcast;
pub(super) mod control;
pub(super) mod gradients;
pub(super) mod indexing;
pub(super) mod masks;
pub(super) mod memory;
pub(super) mod promote;
pub(super) mod random;
pub(super) mod ranks;
pub(super) mod rounded;
pub(super) mod tiles;
