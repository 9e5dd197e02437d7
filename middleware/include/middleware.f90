! middleware.h for Fortran. Compile it with the kernel, which takes the handle as `type(c_ptr), value`.
module middleware
    use, intrinsic :: iso_c_binding
    implicit none
    private
    public :: mw_start, mw_wait

    type, bind(c) :: mw_request
        type(c_funptr) :: start, wait
    end type

    abstract interface
        integer(c_int) function request_call(request) bind(c)
            import :: c_int, c_ptr
            type(c_ptr), value :: request
        end function
    end interface

contains

    integer function mw_start(request)
        type(c_ptr), intent(in) :: request
        type(mw_request), pointer :: calls
        procedure(request_call), pointer :: start
        call c_f_pointer(request, calls)
        call c_f_procpointer(calls%start, start)
        mw_start = start(request)
    end function

    integer function mw_wait(request)
        type(c_ptr), intent(in) :: request
        type(mw_request), pointer :: calls
        procedure(request_call), pointer :: wait
        call c_f_pointer(request, calls)
        call c_f_procpointer(calls%wait, wait)
        mw_wait = wait(request)
    end function

end module
