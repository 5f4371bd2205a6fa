//! PyTorch's functions on blocks, in one table. A front end passes a name and arguments to [`Builder::call`].
//!
//! Each function is written once, in [`library!`], which makes both an entry of the table and a method of
//! [`Array`] that the other formulas can use:
//!
//! ```text
//! fn rsub(input, other; alpha = 1) { other.sub(input, alpha) }
//! composite softmin(input, dim: Option<i64>) { (-input).softmax(dim, None) }
//! ```
//!
//! Names and parameters are PyTorch's. A parameter without a type is an [`Array`], as is the result. Those
//! after `;` are keywords only, and one that begins with `_` has no bearing on the result. An argument that
//! is left out or `None` takes its default, or else is `None`, no [`Dims`] or `false`. A `composite` stays
//! whole in the IR.

/// See the module.
macro_rules! library {
    ($(
        $(#[$doc:meta])*
        $kind:ident $name:ident(
            $($p:ident $(: $p_type:ty)? $(= $p_default:expr)?),+
            $(; $($k:ident $(: $k_type:ty)? $(= $k_default:expr)?),+)?
        ) $(-> $result:ty)? $body:block
    )*) => {
        #[allow(clippy::too_many_arguments, reason = "the parameters are PyTorch's")]
        impl<'a> Array<'a> {$(
            method!($(#[$doc])* $name($($p $(: $p_type)?),+ $($(, $k $(: $k_type)?)+)?) $(-> $result)? $body);
        )*}

        pub(super) const ENTRIES: &[super::Entry] = &[$(super::Entry {
            name: stringify!($name),
            is_composite: matches!(stringify!($kind).as_bytes(), b"composite"),
            parameters: &[$(stringify!($p)),+ $($(, stringify!($k))+)?],
            positional: [$(stringify!($p)),+].len(),
            defaults: || vec![$(default!($($p_default)?)),+ $($(, default!($($k_default)?))+)?],
            run: |call| {
                Ok(Array::$name($(call.take(stringify!($p))?),+ $($(, call.take(stringify!($k))?)+)?).into())
            },
        }),*];
    };
}

/// A first parameter that is an array is the receiver.
macro_rules! method {
    ($(#[$doc:meta])* $name:ident($first:ident $(, $p:ident $(: $t:ty)?)*) $(-> $result:ty)? $body:block) => {
        $(#[$doc])*
        pub fn $name(self $(, $p: or_array!($($t)?))*) -> or_array!($($result)?) {
            let $first = self;
            $body
        }
    };
    ($(#[$doc:meta])* $name:ident($($p:ident $(: $t:ty)?),*) $(-> $result:ty)? $body:block) => {
        $(#[$doc])*
        pub fn $name($($p: or_array!($($t)?)),*) -> or_array!($($result)?) $body
    };
}

macro_rules! or_array {
    () => {
        Self
    };
    ($type:ty) => {
        $type
    };
}

macro_rules! default {
    () => {
        crate::Argument::None
    };
    ($value:expr) => {
        crate::Argument::from($value)
    };
}

mod arguments;
mod array;
mod joining;
mod layers;
mod losses;
mod moving;
mod ordering;
mod pointwise;
mod products;
mod reductions;
mod scattering;
mod shapes;

use super::Function;
use crate::builder::{Builder, Operand};
use crate::{Argument, ErrorKind, Result};
use arguments::{Call, Dims, Ignored, Shape};
use array::Array;
use std::cell::RefCell;

struct Entry {
    name: &'static str,
    is_composite: bool,
    parameters: &'static [&'static str],
    /// How many of them may be given by position.
    positional: usize,
    defaults: fn() -> Vec<Argument<Operand>>,
    run: for<'a> fn(&mut Call<'a>) -> Result<Argument<Operand>>,
}

impl Entry {
    fn find(name: &str) -> Option<Entry> {
        let entry = entries().find(|entry| entry.name() == name).map(|entry| Entry { ..*entry });
        entry.or_else(|| Entry::elementwise(Function::from_name(name)?))
    }

    /// One with more operands has keywords among them, and so an entry of its own.
    fn elementwise(function: Function) -> Option<Entry> {
        Some(Entry {
            name: function.name(),
            is_composite: function.is_composite(),
            parameters: ["input", "other"].get(..function.arity())?,
            positional: function.arity(),
            defaults: Vec::new,
            run: |call| call.apply(),
        })
    }

    fn name(&self) -> &'static str {
        self.name.trim_start_matches("r#")
    }

    /// One argument for each parameter, or what is wrong with the call.
    fn bind(
        &self,
        positional: &[Argument<Operand>],
        keywords: &[(String, Argument<Operand>)],
    ) -> Result<Vec<Argument<Operand>>, String> {
        if positional.len() > self.positional {
            return Err(format!(
                "takes at most {} positional arguments, not {}",
                self.positional,
                positional.len()
            ));
        }
        let mut given: Vec<_> = (0..self.parameters.len()).map(|at| positional.get(at)).collect();
        for (keyword, argument) in keywords {
            let is_named = |own: &&str| own == keyword || own.strip_prefix('_') == Some(keyword);
            let at = self
                .parameters
                .iter()
                .position(is_named)
                .ok_or_else(|| format!("takes no `{keyword}` on blocks"))?;
            if given[at].replace(argument).is_some() {
                return Err(format!("is given `{keyword}` twice"));
            }
        }
        let defaults = (self.defaults)().into_iter().chain(std::iter::repeat(Argument::None));
        let or_default = |(given, default): (Option<&Argument<Operand>>, _)| {
            given.filter(|&given| *given != Argument::None).cloned().unwrap_or(default)
        };
        Ok(given.into_iter().zip(defaults).map(or_default).collect())
    }
}

fn entries() -> impl Iterator<Item = &'static Entry> {
    let groups = [
        pointwise::ENTRIES,
        reductions::ENTRIES,
        shapes::ENTRIES,
        products::ENTRIES,
        joining::ENTRIES,
        moving::ENTRIES,
        ordering::ENTRIES,
        scattering::ENTRIES,
        losses::ENTRIES,
        layers::ENTRIES,
    ];
    groups.into_iter().flatten()
}

/// The names that [`Builder::call`] takes.
pub fn function_names() -> std::collections::BTreeSet<&'static str> {
    let elementwise = Function::ALL.iter().filter_map(|&function| Some(Entry::elementwise(function)?.name));
    entries().map(Entry::name).chain(elementwise).collect()
}

pub(crate) fn composite_parameters(name: &str) -> Option<&'static [&'static str]> {
    Entry::find(name).filter(|entry| entry.is_composite).map(|entry| entry.parameters)
}

impl Builder {
    /// The function that PyTorch calls `name`. A dtype is passed as its name, and several results are a list.
    pub fn call(
        &mut self,
        name: &str,
        positional: &[Argument<Operand>],
        keywords: &[(String, Argument<Operand>)],
    ) -> Result<Argument<Operand>> {
        self.check()?;
        let entry =
            Entry::find(name).ok_or_else(|| self.misuse(format!("`{name}` has no meaning on blocks")))?;
        let arguments = entry.bind(positional, keywords);
        let arguments = arguments
            .map_err(|fault| self.error(ErrorKind::TypeInference, format!("`{name}` {fault}"), ""))?;
        let first = self.kernel.insts.next_key();
        let results = (entry.run)(&mut Call::new(entry.name(), &arguments, &RefCell::new(&mut *self)));
        let results = self.fault.take().map_or(results, Err)?;
        if entry.is_composite {
            self.keep_whole(entry.name(), entry.parameters.iter().copied().zip(&arguments), &results, first);
        }
        Ok(results)
    }
}
