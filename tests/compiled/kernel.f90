integer(c_int) function shift(halo, padded, cells, steps) bind(c)
    use, intrinsic :: iso_c_binding
    use middleware
    implicit none
    type(c_ptr), value :: halo
    integer(c_int), value :: cells, steps
    real(c_double), target, asynchronous :: padded(0:cells + 1)
    integer :: step

    do step = 0, steps - 1
        shift = step
        if (mw_start(halo) /= 0) return
        if (mw_wait(halo) /= 0) return
        padded(1:cells) = padded(0:cells - 1)
    end do
    shift = steps
end function
