//! Elementwise functions of blocks, as operators and methods.

use super::{Block, apply};
use std::ops;

macro_rules! operators {
    ($($trait:ident $method:ident $assign:ident $assign_method:ident $name:literal;)*) => {$(
        impl<T: Into<Block>> ops::$trait<T> for Block {
            type Output = Block;

            #[track_caller]
            fn $method(self, other: T) -> Block {
                apply($name, &[self, other.into()])
            }
        }

        impl<T: Into<Block>> ops::$assign<T> for Block {
            #[track_caller]
            fn $assign_method(&mut self, other: T) {
                *self = apply($name, &[*self, other.into()]);
            }
        }

        operators!(@number $trait $method $name i64 f64);
    )*};
    (@number $trait:ident $method:ident $name:literal $($type:ty)*) => {$(
        impl ops::$trait<Block> for $type {
            type Output = Block;

            #[track_caller]
            fn $method(self, other: Block) -> Block {
                apply($name, &[self.into(), other])
            }
        }
    )*};
}

operators! {
    Add add AddAssign add_assign "add";
    Sub sub SubAssign sub_assign "sub";
    Mul mul MulAssign mul_assign "mul";
    Div div DivAssign div_assign "div";
    Rem rem RemAssign rem_assign "remainder";
    BitAnd bitand BitAndAssign bitand_assign "bitwise_and";
    BitOr bitor BitOrAssign bitor_assign "bitwise_or";
    BitXor bitxor BitXorAssign bitxor_assign "bitwise_xor";
    Shl shl ShlAssign shl_assign "bitwise_left_shift";
    Shr shr ShrAssign shr_assign "bitwise_right_shift";
}

impl ops::Neg for Block {
    type Output = Block;

    #[track_caller]
    fn neg(self) -> Block {
        apply("neg", &[self])
    }
}

impl ops::Not for Block {
    type Output = Block;

    #[track_caller]
    fn not(self) -> Block {
        apply("bitwise_not", &[self])
    }
}

macro_rules! methods {
    ($($name:ident($($operand:ident),*))*) => {
        impl Block {$(
            #[doc = concat!("As PyTorch's `", stringify!($name), "`.")]
            #[track_caller]
            pub fn $name(self, $($operand: impl Into<Block>),*) -> Block {
                apply(stringify!($name), &[self, $($operand.into()),*])
            }
        )*}

        #[test]
        fn every_method_names_a_function_of_its_arity() {
            $(let function = ferrion_ir::builder::Function::from_name(stringify!($name)).expect(stringify!($name));
            assert_eq!(function.arity(), ["self", $(stringify!($operand)),*].len());)*
        }
    };
}

methods! {
    abs() floor() ceil() round() sqrt() rsqrt() exp() exp2() log() log2() log1p() sin() cos() tanh() erf()
    relu() sigmoid() silu() gelu() isnan()
    maximum(other) minimum(other) pow(exponent) floor_divide(divisor) clamp(low, high)
    eq(other) ne(other) lt(other) le(other) gt(other) ge(other)
}
