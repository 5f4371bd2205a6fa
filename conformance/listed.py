"""Helion's tests that Ferrion fails on purpose, each with the reason."""

_WRONG_RESULTS = {
    "test_config_flatten_issue": "it stores at `out[t.end]`, which is past the tensor in the last tile",
    "test_view_blocksize_constexpr": "it stores each half-length tile at `t.begin`, past the result's end",
    "test_register_block_size_codegen_size_hint": "it indexes a tensor one block wide by the whole range",
    "test_1d_slice_from_indexed_value": "its programs store their own values to the same elements",
    "test_arange_tile_block_size": "it counts positions from the start of each tuned tile",
    "test_if_arg_tensor_sum": "it chooses each lane's formula by a sum over its tuned tile",
    "test_keepdim_scalar_reduction_broadcast": "it subtracts the mean of each tuned tile",
    "test_min_max_over_derived_tile_edge_keeps": "it sums each row as far as its own tuned tile ends",
    "test_rand_like_nested_tiles_issue_1208": "it multiplies over two tiles that only its config makes equal",
}
_NEEDLESS_ERRORS = {
    "test_non_persistent_pid_type_errors": "root loops are launches, which run in order",
    "test_loop_dependency_error": "root loops are launches, which run in order",
    "test_block_size_constexpr_branch_merged_divergent_shapes_rejected": "only the config's arm is compiled",
    "test_input_int8_acc_float": "an int8 product may go into a float accumulator",
    "test_closure_fn": "a kernel may hold a `def`",
    "test_while_else_not_supported": "a loop may have an `else`",
    "test_decorator": "a decorator that returns the function itself does no harm",
    "test_empty_device_loop_after_dce": "a loop may do nothing",
    "test_shape_mismatch_missing_keepdims": "an operand is placed by its axes",
    "test_to_triton_code_optional_config": "code without a config is the cost model's",
    "test_print_compile_time_value_error": "`print` takes any items",
    "test_print_no_prefix_error": "`print` takes any items",
    "test_print_non_string_prefix_error": "`print` takes any items",
    "test_dynamic_size_block_errors": "a block may have a run-time length",
    "test_static_range_tuple_indexing_requires_uniform_types": "unrolled items may differ in type",
    "test_torch_chunk_device_error": "blocks have `chunk`",
    "test_torch_split_device_error": "blocks have `split`",
    "test_torch_tensor_split_device_error": "blocks have `tensor_split`",
    "test_torch_unbind_device_error": "blocks have `unbind`",
}
KINDS = {"expects a wrong result": _WRONG_RESULTS, "expects a needless error": _NEEDLESS_ERRORS}


def kind_of(test: str) -> str | None:
    """A key stands for the tests whose names begin with it."""
    return next((kind for kind, names in KINDS.items() if test.startswith(tuple(names))), None)
