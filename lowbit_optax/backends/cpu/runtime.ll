; The FFI handlers that all kernels share. They spread a launch's chunks over XLA's thread pool.
; A name in brackets is an offset or a constant from XLA's FFI header.
;
; A launch is described by a table of i64:
;   ports per leaf, chunks in all, most helpers worth waking,
;   then for each leaf: the chunk after its last, its first chunk, its blocks, its columns, its size,
;   its blocks per chunk, and a slot for each port.
; A slot is 4 * index + source: 0 for an argument, 1 for a result, 2 for the address that one of the call's words holds,
; and 3 for that word itself.

; frame, kernel, table, chunks in all, next chunk, chunks done, threads that hold the job, words
%job = type { ptr, ptr, ptr, i64, i64, i64, i64, ptr }

declare ptr @malloc(i64)
declare void @free(ptr)
declare i32 @[yield]()

define internal ptr @pointer(ptr %base, i64 %offset) {
  %address = getelementptr i8, ptr %base, i64 %offset
  %value = load ptr, ptr %address
  ret ptr %value
}

define internal i64 @item(ptr %array, i64 %index) {
  %address = getelementptr i64, ptr %array, i64 %index
  %value = load i64, ptr %address, align 1
  ret i64 %value
}

define internal void @put(ptr %base, i64 %offset, ptr %value) {
  %address = getelementptr i8, ptr %base, i64 %offset
  store ptr %value, ptr %address
  ret void
}

define internal ptr @buffer(ptr %frame, i64 %list_offset, i64 %offset) {
  %list = call ptr @pointer(ptr %frame, i64 %list_offset)
  %buffer = call ptr @pointer(ptr %list, i64 %offset)
  %data = call ptr @pointer(ptr %buffer, i64 [Buffer.data])
  ret ptr %data
}

define internal ptr @resolve(ptr %frame, ptr %words, i64 %slot) {
  %source = and i64 %slot, 3
  %index = lshr i64 %slot, 2
  %offset = shl i64 %index, 3
  %is_word = icmp uge i64 %source, 2
  br i1 %is_word, label %in_words, label %of_xla
of_xla:
  %is_result = icmp eq i64 %source, 1
  %list_offset = select i1 %is_result, i64 [CallFrame.rets.rets], i64 [CallFrame.args.args]
  %data = call ptr @buffer(ptr %frame, i64 %list_offset, i64 %offset)
  ret ptr %data
in_words:
  %first = call ptr @buffer(ptr %frame, i64 [CallFrame.args.args], i64 0)
  %are_given = icmp ne ptr %words, null
  %all = select i1 %are_given, ptr %words, ptr %first
  %word = getelementptr i8, ptr %all, i64 %offset
  %address = load ptr, ptr %word
  %is_address = icmp eq i64 %source, 2
  %array = select i1 %is_address, ptr %address, ptr %word
  ret ptr %array
}

; Returns the chunk's leaf, which it looks for from %leaves on.
define internal ptr @run_chunk(ptr %job, i64 %chunk, ptr %leaves) {
entry:
  %frame = call ptr @pointer(ptr %job, i64 0)
  %kernel = call ptr @pointer(ptr %job, i64 8)
  %table = call ptr @pointer(ptr %job, i64 16)
  %words = call ptr @pointer(ptr %job, i64 56)
  %ports = call i64 @item(ptr %table, i64 0)
  %arrays = alloca ptr, i64 %ports
  %stride = add i64 %ports, 6
  br label %find
find:
  %leaf = phi ptr [%leaves, %entry], [%next_leaf, %find]
  %next_leaf = getelementptr i64, ptr %leaf, i64 %stride
  %end = call i64 @item(ptr %leaf, i64 0)
  %found = icmp slt i64 %chunk, %end
  br i1 %found, label %gather, label %find
gather:
  %port = phi i64 [0, %find], [%next_port, %gather]
  %slots = getelementptr i64, ptr %leaf, i64 6
  %slot = call i64 @item(ptr %slots, i64 %port)
  %array = call ptr @resolve(ptr %frame, ptr %words, i64 %slot)
  %place = getelementptr ptr, ptr %arrays, i64 %port
  store ptr %array, ptr %place
  %next_port = add i64 %port, 1
  %more = icmp slt i64 %next_port, %ports
  br i1 %more, label %gather, label %compute
compute:
  %begin = call i64 @item(ptr %leaf, i64 1)
  %blocks = call i64 @item(ptr %leaf, i64 2)
  %columns = call i64 @item(ptr %leaf, i64 3)
  %size = call i64 @item(ptr %leaf, i64 4)
  %per_chunk = call i64 @item(ptr %leaf, i64 5)
  %within = sub i64 %chunk, %begin
  %first = mul i64 %within, %per_chunk
  %full = add i64 %first, %per_chunk
  %is_full = icmp slt i64 %full, %blocks
  %stop = select i1 %is_full, i64 %full, i64 %blocks
  call void %kernel(ptr %arrays, i64 %size, i64 %columns, i64 %first, i64 %stop)
  ret ptr %leaf
}

; Takes chunks until none is left. A helper that starts late finds none, and never touches the finished call's frame.
define internal void @work(ptr %job) {
entry:
  %chunks = call i64 @item(ptr %job, i64 3)
  %next = getelementptr %job, ptr %job, i32 0, i32 4
  %done = getelementptr %job, ptr %job, i32 0, i32 5
  %table = call ptr @pointer(ptr %job, i64 16)
  %leaves = getelementptr i64, ptr %table, i64 3
  br label %take
take:
  %last_leaf = phi ptr [%leaves, %entry], [%leaf, %compute]
  %chunk = atomicrmw add ptr %next, i64 1 monotonic
  %is_left = icmp slt i64 %chunk, %chunks
  br i1 %is_left, label %compute, label %exit
compute:
  %leaf = call ptr @run_chunk(ptr %job, i64 %chunk, ptr %last_leaf)
  atomicrmw add ptr %done, i64 1 release
  br label %take
exit:
  ret void
}

define internal void @release(ptr %job) {
  %holders = getelementptr %job, ptr %job, i32 0, i32 6
  %before = atomicrmw sub ptr %holders, i64 1 acq_rel
  %is_last = icmp eq i64 %before, 1
  br i1 %is_last, label %last, label %exit
last:
  call void @free(ptr %job)
  br label %exit
exit:
  ret void
}

define internal void @help(ptr %job) {
  call void @work(ptr %job)
  call void @release(ptr %job)
  ret void
}

; Calls a function of XLA's whose arguments begin with their size, an extension and the context. Says if it worked.
define internal i1 @call_xla(ptr %frame, i64 %function_offset, ptr %args, i64 %size) {
  %api = call ptr @pointer(ptr %frame, i64 [CallFrame.api])
  %function = call ptr @pointer(ptr %api, i64 %function_offset)
  store i64 %size, ptr %args
  call void @put(ptr %args, i64 [ThreadPool_Schedule_Args.extension_start], ptr null)
  %error = call ptr %function(ptr %args)
  %worked = icmp eq ptr %error, null
  br i1 %worked, label %exit, label %discard
discard:
  %destroy = call ptr @pointer(ptr %api, i64 [Api.XLA_FFI_Error_Destroy])
  store i64 [sizeof Error_Destroy_Args], ptr %args
  call void @put(ptr %args, i64 [Error_Destroy_Args.error], ptr %error)
  call void %destroy(ptr %args)
  br label %exit
exit:
  ret i1 %worked
}

; Where XLA offers no pool, the caller does all the work.
define internal void @wake_helpers(ptr %frame, ptr %job, i64 %most) {
entry:
  %args = alloca i8, i64 [sizeof ThreadPool_Schedule_Args], align 8
  %count = alloca i64
  store i64 1, ptr %count
  %holders = getelementptr %job, ptr %job, i32 0, i32 6
  %context = call ptr @pointer(ptr %frame, i64 [CallFrame.ctx])
  call void @put(ptr %args, i64 [ThreadPool_NumThreads_Args.ctx], ptr %context)
  call void @put(ptr %args, i64 [ThreadPool_NumThreads_Args.num_threads], ptr %count)
  call i1 @call_xla(ptr %frame, i64 [Api.XLA_FFI_ThreadPool_NumThreads], ptr %args, i64 [sizeof ThreadPool_NumThreads_Args])
  %threads = load i64, ptr %count
  br label %test
test:
  %woken = phi i64 [0, %entry], [%working, %wake]
  %working = add i64 %woken, 1
  %has_thread = icmp slt i64 %working, %threads
  %has_work = icmp slt i64 %woken, %most
  %more = and i1 %has_thread, %has_work
  br i1 %more, label %wake, label %exit
wake:
  atomicrmw add ptr %holders, i64 1 monotonic
  call void @put(ptr %args, i64 [ThreadPool_Schedule_Args.ctx], ptr %context)
  call void @put(ptr %args, i64 [ThreadPool_Schedule_Args.task], ptr @help)
  call void @put(ptr %args, i64 [ThreadPool_Schedule_Args.data], ptr %job)
  %worked = call i1 @call_xla(ptr %frame, i64 [Api.XLA_FFI_ThreadPool_Schedule], ptr %args, i64 [sizeof ThreadPool_Schedule_Args])
  br i1 %worked, label %test, label %refused
refused:
  call void @release(ptr %job)
  br label %exit
exit:
  ret void
}

define internal void @launch(ptr %frame, ptr %kernel, ptr %table, ptr %words) {
entry:
  %chunks = call i64 @item(ptr %table, i64 1)
  %most = call i64 @item(ptr %table, i64 2)
  %job = call ptr @malloc(i64 64)
  store %job { ptr null, ptr null, ptr null, i64 0, i64 0, i64 0, i64 1, ptr null }, ptr %job
  call void @put(ptr %job, i64 0, ptr %frame)
  call void @put(ptr %job, i64 8, ptr %kernel)
  call void @put(ptr %job, i64 16, ptr %table)
  call void @put(ptr %job, i64 56, ptr %words)
  %chunks_address = getelementptr %job, ptr %job, i32 0, i32 3
  store i64 %chunks, ptr %chunks_address
  call void @wake_helpers(ptr %frame, ptr %job, i64 %most)
  call void @work(ptr %job)
  %done_address = getelementptr %job, ptr %job, i32 0, i32 5
  br label %wait
wait:
  ; Only chunks that a running thread has taken are waited for, so a busy pool cannot deadlock.
  %done = load atomic i64, ptr %done_address acquire, align 8
  %is_finished = icmp eq i64 %done, %chunks
  br i1 %is_finished, label %exit, label %pause
pause:
  call i32 @[yield]()
  br label %wait
exit:
  call void @release(ptr %job)
  ret void
}

; Argument 0 holds the address of the words, and that of a list of kernels and their tables, which ends in null.
define internal void @launch_all(ptr %frame) {
entry:
  %given = call ptr @buffer(ptr %frame, i64 [CallFrame.args.args], i64 0)
  %words = call ptr @pointer(ptr %given, i64 0)
  %list = call ptr @pointer(ptr %given, i64 8)
  br label %test
test:
  %pair = phi ptr [%list, %entry], [%next, %run]
  %kernel = load ptr, ptr %pair
  %is_end = icmp eq ptr %kernel, null
  br i1 %is_end, label %exit, label %run
run:
  %table = call ptr @pointer(ptr %pair, i64 8)
  call void @launch(ptr %frame, ptr %kernel, ptr %table, ptr %words)
  %next = getelementptr ptr, ptr %pair, i64 2
  br label %test
exit:
  ret void
}

; With a kernel, the call's one attribute is its table, and argument 0 the words. Without, see @launch_all.
define ptr @handle(ptr %frame, ptr %kernel) {
entry:
  ; XLA asks for the handler's version by calling it with an extension of type 1.
  %extension = call ptr @pointer(ptr %frame, i64 [CallFrame.extension_start])
  %is_plain = icmp eq ptr %extension, null
  br i1 %is_plain, label %execute, label %inspect
inspect:
  %type_address = getelementptr i8, ptr %extension, i64 [Metadata_Extension.extension_base.type]
  %type = load i32, ptr %type_address
  %is_query = icmp eq i32 %type, 1
  br i1 %is_query, label %describe, label %execute
describe:
  %metadata = call ptr @pointer(ptr %extension, i64 [Metadata_Extension.metadata])
  %major = getelementptr i8, ptr %metadata, i64 [Metadata.api_version.major_version]
  %minor = getelementptr i8, ptr %metadata, i64 [Metadata.api_version.minor_version]
  %traits = getelementptr i8, ptr %metadata, i64 [Metadata.traits]
  store i32 [major], ptr %major
  store i32 [minor], ptr %minor
  store i32 0, ptr %traits
  call void @put(ptr %metadata, i64 [Metadata.state_type_id], ptr null)
  ret ptr null
execute:
  %is_list = icmp eq ptr %kernel, null
  br i1 %is_list, label %several, label %one
several:
  call void @launch_all(ptr %frame)
  ret ptr null
one:
  %attributes = call ptr @pointer(ptr %frame, i64 [CallFrame.attrs.attrs])
  %attribute = load ptr, ptr %attributes
  %table = call ptr @pointer(ptr %attribute, i64 [Array.data])
  call void @launch(ptr %frame, ptr %kernel, ptr %table, ptr null)
  ret ptr null
}
