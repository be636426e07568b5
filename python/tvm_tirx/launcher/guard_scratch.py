"""Free a launcher's scratch memory even if it raises.

TIRx has no `finally`: a failed check or call returns at once. So the launcher becomes private, and
this takes its name:

    def main(handle, args, count, result):
        tvm_tirx.enter_launcher()
        status = main_body(handle, args, count, result)
        tvm_tirx.leave_launcher(status)
        return status
"""

from tvm import IRModule, ir, tirx

from ..ir import calls_by_name, collect, seq, when

_ALLOCATORS = "tvm_tirx.acquire_scratch", "tvm_tirx.acquire_counters", "tvm_tirx.make_stand_in"


def guard_scratch(mod: IRModule) -> IRModule:
    """Wrap each launcher of a module that has been through `MakePackedAPI`."""
    functions = dict(mod.functions_items())
    if not any(map(_allocates, functions.values())):
        return mod
    for name, func in mod.functions_items():
        if func.attrs.get("calling_conv") == ir.CallingConv.C_PACKED_FUNC:
            private = ir.GlobalVar(f"{name.name_hint}.body")
            unnamed = func.without_attr("global_symbol")
            functions[private] = unnamed.without_attr("tirx.is_entry_func")
            functions[name] = _guard(func, private)
    return IRModule(functions, attrs=mod.attrs)


def _allocates(func: tirx.PrimFunc) -> bool:
    if func.attrs.get("calling_conv") == ir.CallingConv.DEVICE_KERNEL_LAUNCH:
        return False
    return any(calls_by_name(x, name) for x in collect(func.body, ir.Call) for name in _ALLOCATORS)


def _guard(func: tirx.PrimFunc, private: ir.GlobalVar) -> tirx.PrimFunc:
    params = [tirx.Var(param.name, param.ty) for param in func.params]
    status = tirx.Var("status", "int32")
    body = seq(
        tirx.call_packed("tvm_tirx.enter_launcher"),
        tirx.Bind(status, ir.Call(private, params, ret_ty=status.ty)),
        tirx.call_packed("tvm_tirx.leave_launcher", status),
        when(status != 0, tirx.tvm_throw_last_error()),
        tirx.Return(tirx.const(0)),
    )
    return tirx.PrimFunc(params, body, func.ret_type, attrs=func.attrs)
