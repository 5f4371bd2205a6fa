//! A body: what a loop computes and stores at one position.
//!
//! An elementwise body has one variable. A body of rows has two, [`ROW`] and [`COLUMN`], and may reduce along
//! either. An epilogue or a prologue has one for each dimension of the ready kernel's tensor.

use super::count::{Count, Sizes};
use super::index::{Index, Source};
use ferrion_ir::program::{Buffer, Expr};
use ferrion_ir::{AtomicOp, BinaryOp, DType};
use std::collections::BTreeSet;

pub const ROW: usize = 0;
pub const COLUMN: usize = 1;

/// Its operands are earlier terms of the body.
#[derive(Clone, Debug, PartialEq)]
pub enum Term {
    Load(Buffer, Index),
    Number(Expr),
    Position(Index),
    Apply(usize, Vec<usize>),
    Convert(usize),
    /// A conversion for a buffer's sake. Whoever widens it again gets the value that was not rounded.
    Narrow(usize),
    /// An index that the statement checks against a bound.
    Checked {
        index: usize,
        bound: Count,
        wraps: bool,
        statement: usize,
    },
    /// Along a row.
    Reduce(BinaryOp, usize),
    /// What the ready kernel stores.
    Stored,
}

impl Term {
    pub fn operands(&self) -> Vec<usize> {
        match self {
            Term::Load(_, index) | Term::Position(index) => index.terms().collect(),
            Term::Apply(_, operands) => operands.clone(),
            Term::Convert(a) | Term::Narrow(a) | Term::Checked { index: a, .. } | Term::Reduce(_, a) => {
                vec![*a]
            }
            Term::Number(_) | Term::Stored => Vec::new(),
        }
    }
}

/// How often a store happens.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Level {
    Lane,
    Row,
    /// For each column and each band of rows, with the values of that band joined. The bands' results follow
    /// each other in the buffer.
    Band(BinaryOp),
}

#[derive(Clone, Debug)]
pub struct Store {
    pub buffer: Buffer,
    pub address: Index,
    pub value: usize,
    pub level: Level,
    pub combine: Option<AtomicOp>,
}

impl Store {
    /// Whether a load at its address gives its value.
    pub fn is_plain(&self) -> bool {
        self.combine.is_none()
            && !matches!(self.level, Level::Band(_))
            && self.address.terms().next().is_none()
    }
}

#[derive(Clone, Debug, Default)]
pub struct Body {
    pub extents: Vec<Count>,
    pub terms: Vec<(Term, DType)>,
    /// They follow all loads.
    pub stores: Vec<Store>,
    /// The statements that it computes.
    pub origins: BTreeSet<usize>,
}

/// What a term's value changes with.
#[derive(Clone, Copy, Default)]
pub struct Reach {
    /// A bit for each variable.
    pub variables: u32,
    pub needs_reduction: bool,
}

impl Reach {
    pub fn has(self, variable: usize) -> bool {
        self.variables >> variable & 1 == 1
    }
}

impl Body {
    pub fn new(extents: Vec<Count>) -> Body {
        Body { extents, ..Body::default() }
    }

    pub fn dtype(&self, term: usize) -> DType {
        self.terms[term].1
    }

    pub fn add(&mut self, term: Term, dtype: DType) -> usize {
        match term {
            Term::Convert(from) | Term::Narrow(from) => match self.terms[from].0 {
                _ if self.dtype(from) == dtype => return from,
                Term::Narrow(wide) if self.dtype(wide) == dtype && dtype == DType::F32 => return wide,
                _ => {}
            },
            _ => {}
        }
        let new = (term, dtype);
        self.terms.iter().position(|old| *old == new).unwrap_or_else(|| {
            self.terms.push(new);
            self.terms.len() - 1
        })
    }

    pub fn loads(&self) -> impl Iterator<Item = (Buffer, &Index)> {
        self.terms.iter().filter_map(|(term, _)| match term {
            Term::Load(buffer, address) => Some((*buffer, address)),
            _ => None,
        })
    }

    pub fn accesses(&self) -> impl Iterator<Item = (Buffer, &Index)> {
        self.loads().chain(self.stores.iter().map(|store| (store.buffer, &store.address)))
    }

    /// Adds the terms of `other`, with `variables` for its own, and gives their numbers. A load of what this
    /// body stores becomes the stored value. It gives `None` if that is not known.
    fn import(&mut self, other: &Body, variables: &[Index], sizes: &Sizes) -> Option<Vec<usize>> {
        let mut new: Vec<usize> = Vec::new();
        for (term, dtype) in &other.terms {
            let term = match term {
                Term::Load(buffer, address) => {
                    let address = address.substitute(variables, &new, sizes);
                    match Vec::from_iter(self.stores.iter().filter(|store| store.buffer == *buffer))[..] {
                        [] => Term::Load(*buffer, address),
                        [store] if store.is_plain() && store.address == address => Term::Convert(store.value),
                        _ => return None,
                    }
                }
                Term::Position(index) => Term::Position(index.substitute(variables, &new, sizes)),
                Term::Apply(formula, operands) => {
                    Term::Apply(*formula, operands.iter().map(|&operand| new[operand]).collect())
                }
                Term::Convert(a) => Term::Convert(new[*a]),
                Term::Narrow(a) => Term::Narrow(new[*a]),
                Term::Reduce(op, a) => Term::Reduce(*op, new[*a]),
                Term::Checked { index, bound, wraps, statement } => Term::Checked {
                    index: new[*index],
                    bound: bound.clone(),
                    wraps: *wraps,
                    statement: *statement,
                },
                Term::Number(_) | Term::Stored => term.clone(),
            };
            new.push(self.add(term, *dtype));
        }
        self.origins.extend(&other.origins);
        Some(new)
    }

    /// The value that `other`, which only fills a buffer, has for the element at `address`. This body has no
    /// stores yet.
    pub fn inline(&mut self, other: &Body, address: Index, sizes: &Sizes) -> usize {
        self.import(other, &[address], sizes).expect("nothing is stored")[other.stores[0].value]
    }

    /// Adds all of `other`. With `per_row`, it runs once for each row.
    pub fn append(&mut self, other: &Body, variables: &[Index], per_row: bool, sizes: &Sizes) -> Option<()> {
        let new = self.import(other, variables, sizes)?;
        self.stores.extend(other.stores.iter().map(|store| Store {
            address: store.address.substitute(variables, &new, sizes),
            value: new[store.value],
            level: if per_row { Level::Row } else { store.level },
            ..store.clone()
        }));
        Some(())
    }

    /// The same over other variables, of which `variables` give its own.
    pub fn over(&self, extents: Vec<Count>, variables: &[Index], sizes: &Sizes) -> Body {
        let mut body = Body::new(extents);
        body.append(self, variables, false, sizes).expect("nothing is stored");
        body
    }

    /// Drops the stores that `is_needed` does not want, and then the terms that no store reads.
    pub fn prune(&mut self, is_needed: impl Fn(Buffer) -> bool) {
        self.stores.retain(|store| is_needed(store.buffer));
        let mut is_live = vec![false; self.terms.len()];
        let roots = self.stores.iter().flat_map(|store| store.address.terms().chain([store.value]));
        roots.for_each(|term| is_live[term] = true);
        for at in (0..self.terms.len()).rev() {
            if is_live[at] {
                self.terms[at].0.operands().into_iter().for_each(|operand| is_live[operand] = true);
            }
        }
        let new: Vec<usize> = is_live
            .iter()
            .scan(0, |next, &is| Some(std::mem::replace(next, *next + usize::from(is))))
            .collect();
        let mut flags = is_live.into_iter();
        self.terms.retain(|_| flags.next() == Some(true));
        for (term, _) in &mut self.terms {
            match term {
                Term::Load(_, index) | Term::Position(index) => renumber(index, &new),
                Term::Apply(_, operands) => operands.iter_mut().for_each(|operand| *operand = new[*operand]),
                Term::Convert(a) | Term::Narrow(a) | Term::Checked { index: a, .. } | Term::Reduce(_, a) => {
                    *a = new[*a];
                }
                Term::Number(_) | Term::Stored => {}
            }
        }
        for store in &mut self.stores {
            store.value = new[store.value];
            renumber(&mut store.address, &new);
        }
    }

    /// Of each term. Those variables from `columns` on are the ones that a reduction removes.
    pub fn reaches(&self, columns: usize) -> Vec<Reach> {
        let mut reaches: Vec<Reach> = Vec::new();
        for (term, _) in &self.terms {
            let mut reach = Reach::default();
            for operand in term.operands() {
                reach.variables |= reaches[operand].variables;
                reach.needs_reduction |= reaches[operand].needs_reduction;
            }
            match term {
                Term::Load(_, index) | Term::Position(index) => {
                    let variables = index.digits().into_iter().filter_map(|digit| digit.variable());
                    variables.for_each(|variable| reach.variables |= 1 << variable);
                }
                Term::Reduce(..) => {
                    reach =
                        Reach { variables: reach.variables & ((1 << columns) - 1), needs_reduction: true };
                }
                Term::Stored => reach.variables = u32::MAX,
                _ => {}
            }
            reaches.push(reach);
        }
        reaches
    }

    pub fn has_bands(&self) -> bool {
        self.stores.iter().any(|store| matches!(store.level, Level::Band(_)))
    }

    /// Whether it does anything once for each row.
    pub fn works_per_row(&self) -> bool {
        self.terms.iter().any(|(term, _)| matches!(term, Term::Reduce(..)))
            || self.stores.iter().any(|store| store.level == Level::Row)
    }

    /// Whether a body of rows must go over a row again after it has reduced it.
    pub fn revisits_rows(&self) -> bool {
        let reaches = self.reaches(COLUMN);
        let reduced = self.terms.iter().filter_map(|(term, _)| match term {
            Term::Reduce(_, value) => Some(*value),
            _ => None,
        });
        let in_lanes = self.stores.iter().filter(|store| store.level != Level::Row);
        let stored = in_lanes.flat_map(|store| store.address.terms().chain([store.value]));
        reduced.chain(stored).any(|term| reaches[term].needs_reduction)
    }

    /// The access that names the most elements.
    pub fn largest_access(&self, sizes: &Sizes) -> Option<&Index> {
        let addresses = Vec::from_iter(self.accesses().map(|access| access.1));
        addresses.into_iter().rev().max_by_key(|address| sizes.example(&address.distinct()))
    }

    /// Whether neighbouring rows, and not columns, lie side by side in memory.
    pub fn runs_down(&self, sizes: &Sizes) -> bool {
        self.largest_access(sizes).and_then(|address| address.inner()?.variable()) == Some(ROW)
    }
}

fn renumber(index: &mut Index, new: &[usize]) {
    for (digit, _) in &mut index.parts {
        match &mut digit.source {
            Source::Term(term) => *term = new[*term],
            Source::Sum(sum) => renumber(sum, new),
            Source::Variable(_) => {}
        }
    }
}
