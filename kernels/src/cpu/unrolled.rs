//! Loops that are always unrolled.

/// A `for` loop over literals, written out. The compiler does not unroll a long body, and would then
/// work out at run time the shifts, masks and offsets that follow from the index.
macro_rules! unrolled {
    (for $index:ident in [$($value:literal),*] $body:block) => {$({
        let $index: usize = $value;
        $body
    })*};
}
pub(crate) use unrolled;
